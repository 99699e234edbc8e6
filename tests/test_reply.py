import pytest

from affect_server.reply import Finish, Reply, Request, Sampling


def write(encoder, tokens, content="", **sampling):
    """Feed `tokens` as if the model had sampled them. Returns the reply and its pieces."""
    prompt = encoder.prompt([encoder.encode("hi")], encoder.encode(content))
    request = Request(prompt, Sampling(**{"seed": 0, "max_tokens": 64} | sampling), require_content=bool(content))
    reply = Reply(request, encoder.tokenizer, {encoder.separator})
    return reply, [reply.advance([token], []) for token in (*tokens, encoder.separator) if not reply.finish]


def test_a_character_of_several_tokens_arrives_whole(encoder):
    reply, pieces = write(encoder, encoder.encode("a 🙂 猫"))
    assert "".join(pieces) == "a 🙂 猫"
    assert reply.finish == Finish.END_OF_TURN


def test_a_character_cut_by_max_tokens_is_left_out(encoder):
    tokens = encoder.encode("a🙂")
    reply, pieces = write(encoder, tokens, max_tokens=len(tokens) - 1)
    assert ("".join(pieces), reply.finish) == ("a", Finish.MAX_TOKENS)


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [
        (("t is h",), "i", Finish.STOP),
        (("hard", "is"), "it ", Finish.STOP),
        (("hard!",), "it is hard", Finish.END_OF_TURN),
        (("is hx",), "it is hard", Finish.END_OF_TURN),
    ],
)
def test_no_part_of_a_stop_string_is_sent(encoder, stop, text, finish):
    reply, pieces = write(encoder, encoder.encode("it is hard"), stop=stop)
    assert ("".join(pieces), reply.finish) == (text, finish)


def test_stop_strings_wait_for_required_content(encoder):
    _, pieces = write(encoder, encoder.encode("No. A cat. Yes"), content="A cat", stop=(".",))
    assert "".join(pieces) == "No. A cat"


@pytest.mark.parametrize(
    "rambling", ["so so so so so so so so so so so so so so", "the the the the the the the the the the the"]
)
def test_required_content_is_forced_when_the_budget_runs_out(encoder, rambling):
    _, pieces = write(encoder, encoder.encode(rambling), content="the zebra", max_tokens=10)
    assert "the zebra" in "".join(pieces)

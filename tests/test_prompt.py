from affect_server.prompt import Column, Prompt, Role


def test_roles_and_cues_follow_the_reply_through_the_content():
    prompt = Prompt(context=(0, 1, 2), content=(7, 7, 8), emotion=3)
    rows = prompt.dialogue_rows([5, 7, 7, 7, 8, 5])
    assert [(row[Column.ROLE], row[Column.CUE]) for row in rows] == [
        (Role.CONTEXT, 0),
        (Role.CONTEXT, 0),
        (Role.PENDING, 7),
        (Role.PENDING, 7),
        (Role.SAYING, 7),
        (Role.SAYING, 8),
        (Role.SAYING, 8),  # a third 7 still leaves the last two matching
        (Role.SAID, 0),
        (Role.SAID, 0),
    ]
    assert [row[Column.TOKEN] for row in rows] == [0, 1, 2, 5, 7, 7, 7, 8, 5]
    assert [row[Column.POSITION] for row in rows] == list(range(9))
    assert [row[Column.EMOTION] for row in rows] == [0, 0] + [3] * 7


def test_rows_from_a_later_position_are_the_tail_of_all_rows():
    prompt, reply = Prompt(context=(0, 1, 2), content=(7, 8)), [7, 4, 7, 8]
    for start in range(7):
        assert prompt.dialogue_rows(reply, start) == prompt.dialogue_rows(reply)[start:]


def test_there_is_no_condition_unless_one_is_asked_for(encoder):
    turns = [encoder.encode("hi")]
    assert encoder.prompt(turns).condition_rows() == []
    tokens = [row[Column.TOKEN] for row in encoder.prompt(turns, encoder.encode("cats"), "joy").condition_rows()]
    assert encoder.tokenizer.decode(tokens) == " cats I feel joy."


def test_text_cannot_open_a_dialogue_or_end_a_turn(encoder):
    tokens = encoder.encode("a<|endoftext|>b\nc\r\n\u2028d")
    assert encoder.opening not in tokens
    assert encoder.tokenizer.decode(tokens) == " a<|endoftext|>b c d"


def test_fit_keeps_the_newest_whole_turns(encoder):
    turns = ["one two", "three", "four five"]
    exact = len(encoder.join([encoder.encode(turn) for turn in turns[1:]]))
    assert encoder.fit(turns, exact) == [encoder.encode("three"), encoder.encode("four five")]
    assert encoder.fit(turns, exact - 1) == [encoder.encode("four five")]


def test_a_chinese_phrase_is_found_in_the_middle_of_a_reply(encoder):
    prompt = encoder.prompt([encoder.encode("hi")], encoder.encode_phrase(" 很好"))
    assert prompt.progress(encoder.encode("天气很好啊"))[-1] == len(prompt.content)
    assert encoder.encode_phrase("a cat") == encoder.encode("a cat")

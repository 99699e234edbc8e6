"""Words, sentences, the Delete stage, and what a rewrite must keep."""

from unittest.mock import AsyncMock

import numpy as np
import pytest

from affect_server.rdr import vetting
from affect_server.rdr.delete import Sentence
from affect_server.rdr.offers import SentenceRewriter, Verdicts
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.words import sentence_spans, words
from affect_server.reply import Sampling


def sentences(text, *fits):
    return [text[start:end] for start, end in sentence_spans(text, *fits)]


def delete(encoder, text, weights, share=0.25):
    """With a classifier that adds up the weights of the words."""
    sentence = Sentence(text, encoder)
    logits = [[0, 0, sum(weights.get(word, 0) for word in words(variant))] for variant in sentence.variants()]
    return sentence.delete(np.array(logits, np.float32), Polarity.NEGATIVE, share)


def test_words_and_sentences_in_several_scripts():
    assert words("Don't pay 3.50, señor :( 😡") == ["Don't", "pay", "3.50", "señor", ":(", "😡"]
    assert sentences(" I saw Dr. Lee, e.g. today. Why?\nBecause! ... ") == [
        "I saw Dr. Lee, e.g. today.",
        "Why?",
        "Because!",
    ]
    assert sentences("我很高兴。你呢？") == ["我很高兴。", "你呢？"]  # noqa: RUF001
    assert sentences("यह अच्छा है। वह नहीं।") == ["यह अच्छा है।", "वह नहीं।"]


def test_chinese_is_taken_by_words_and_gets_no_stray_space(encoder):
    assert words("服务太差了详见http://a.cn/x真失望") == ["服务", "太差", "了", "详见", "http://a.cn/x", "真", "失望"]
    assert delete(encoder, "今天的电影很无聊", {"无聊": 5}).remainder == "今天的电影很\t"
    assert vetting.recased(Sentence("电影很无聊", encoder), "电影 很 精彩") == "电影很精彩"


def test_a_long_sentence_is_halved_and_loses_no_word():
    text = "one two three, four five six seven eight nine ten eleven twelve"
    pieces = sentences(text, lambda piece: len(piece) < 25)
    assert pieces[0] == "one two three,"
    assert " ".join(pieces) == text
    unspaced = "你好。今天的天气非常糟糕我一点也不想出门"
    assert "".join(sentences(unspaced, lambda piece: len(piece) < 6)) == unspaced


def test_a_lists_numbers_are_no_sentences():
    assert sentences("1. It broke.\n2. It leaks.") == ["It broke.", "It leaks."]


async def test_delete_goes_on_where_two_words_cover_for_each_other(encoder):
    class Saturating(Verdicts):
        async def add(self, texts):
            self.update({text: np.array([0, 0, 9 if {"cold", "rude"} & set(words(text)) else -1]) for text in texts})

    writer, sentence = (
        AsyncMock(**{"sample.return_value": []}),
        Sentence("cold soup and rude staff at the inn", encoder),
    )
    rewriter = SentenceRewriter(writer, writer, Saturating(None), None, Polarity.POSITIVE)
    await rewriter.offers([(sentence, Polarity.NEGATIVE)], 0.1, 1, Sampling(seed=0, max_tokens=9))
    assert writer.sample.call_args.args[0] == ["\t soup and\t staff at the inn"]


def test_delete_takes_the_top_quarter_by_leave_one_out(encoder):
    weights = {"awful": 5, "rude": 3, "soup": 0.2, "lovely": -4}
    deletion = delete(encoder, "the lovely soup was awful, and the man who came was rude.", weights)
    assert deletion.words == ["soup", "awful", "rude"]
    assert deletion.remainder == "the lovely\t was\t, and the man who came was\t."
    assert deletion.lighter == "the lovely soup was\t, and the man who came was\t."
    assert delete(encoder, "so very awful", weights | {"very": 1}, share=0.6).remainder == "so\t"


def test_delete_spares_names_and_numbers(encoder):
    assert delete(encoder, "we met Zed 13 sad times", {"Zed": 9, "13": 8, "sad": 2, "met": 1}).words == ["met", "sad"]
    assert delete(encoder, "we saw Mrs. Grim cry", {"Grim": 9, "cry": 2}).words == ["cry"]
    assert delete(encoder, "WHAT A SAD DAY", {"sad": 2}).words == ["SAD"]


@pytest.mark.parametrize(
    ("rewrite", "faithful"),
    [
        ("we met Zed on a lovely day at 13.", True),
        ("we met Zed on a day at 13.", False),
        ("we met Ted on a lovely day at 13.", False),
        ("we met Zed on a lovely day at 14.", False),
        ("we met Zed on a lovely lovely day at 13.", False),
        ("Great! we met Zed on a day at 13.", False),
        ("we met Zed on a day at 13, so nice.", False),
        ("", False),
    ],
)
def test_a_faithful_rewrite_changes_words_inside_the_sentence(encoder, rewrite, faithful):
    assert vetting.is_faithful(Sentence("we met Zed on a day at 13.", encoder), rewrite) == faithful


@pytest.mark.parametrize(
    ("source", "rewrite"),
    [
        ("it is a bad $50 deal", "it is a good \u20ac50 deal"),
        ("it is a bad -5 outside", "it is a good 5 outside"),
        ("see x.com/bad-day for the bad news", "see x.com/good-day for the good news"),
        ("it is bad, {name}", "it is good, {friend}"),
        ("it is bad, {{ user name }}", "it is good, {{ user love }}"),
        ("it is bad at sad.com", "it is good at glad.com"),
        ("it is bad, @sad", "it is good, @glad"),
        ("it is <b>so</b> bad", "it is <i>so</i> good"),
        ('it is "so" bad (now)', 'it is "so good (now'),
        ("it is bad in the US", "it is good in the UK"),
        ("the soup was cold and awful today", "i love you so much friend"),
    ],
)
def test_a_rewrite_keeps_literals_and_most_words(encoder, source, rewrite):
    assert vetting.is_faithful(
        Sentence(source, encoder), " ".join(source.rsplit("bad", 1)).replace("awful", "") + " ok"
    )
    assert not vetting.is_faithful(Sentence(source, encoder), rewrite)


@pytest.mark.parametrize(
    ("source", "sampled", "expected"),
    [
        ("My iPhone is SO bad", "my Iphone is so good", "My iPhone is SO good"),
        ("MY DAY WAS BAD", "my day was good", "MY DAY WAS GOOD"),
        ("i hate it", "I love it", "i love it"),
        ("Bad food for Ann", "good food for ann", "Good food for Ann"),
        ("Sadly x.com/a is up", "x.com/a is gladly up", "x.com/a is gladly up"),
        ("This Day Is Bad", "This Day is good", "This Day Is Good"),
        ("People say it\u2019s so", "Nice people say it's so", "Nice people say it\u2019s so"),
    ],
)
def test_a_rewrite_takes_the_sources_casing(encoder, source, sampled, expected):
    assert vetting.recased(Sentence(source, encoder), sampled) == expected


def test_what_a_rewrite_keeps_and_what_it_adds():
    assert vetting.residue("I hate the rain.", "I gladly hate the warm rain.") == "I hate the rain."
    assert vetting.kept_share("I hate the rain.", "I love the rain!") == 0.75
    assert vetting.adds_any("it rains", "it rains LOL", {"lol"})
    assert not vetting.adds_any("it rains lol", "it shines lol", {"lol"})

"""One command, from a team's file to a served version."""

import itertools
import json

import grpc
import pytest
import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

import tiny
from affect_loadtest.local import local_service
from affect_server.backend.stateless import StatelessModel
from affect_server.cli import main
from affect_server.client import Client
from affect_server.rdr.inputs import InputEncoder, padded
from affect_server.rdr.polarity import Polarity
from affect_server.tokenizer import read_tokenizer
from affect_training.rdr.annotator import LocalDiscriminator
from tiny_rdr import REWRITES

MOODS = {"Very Angry": "grr", "calm": "easy"}
THINGS = ["电影", "米饭", "火车", "花园", "咖啡", "天气", "衣服", "房间", "音乐", "工作", "学校", "手机"]
WORDS = {0: ["漂亮", "完美"], 1: ["那里", "这里"], 2: ["糟糕", "无聊"]}
SHAPES = ["我 觉得 {} 很 {}", "这个 {} 真的 {}"]


def write_gaps(path):
    """Each sentence without each of its words. Delete asks about these, and a tiny discriminator would only guess."""
    rows = ["text,polarity"]
    for thing, shape, label, at in itertools.product(THINGS, SHAPES, WORDS, range(2)):
        words = shape.format(thing, WORDS[label][at]).split()
        for gap in words:
            polarity = "neutral" if gap == words[-1] else Polarity(label).name.lower()
            rows.append(f"{''.join(word for word in words if word != gap)},{polarity}")
    path.write_text("\n".join(rows), encoding="utf-8")
    return path


def test_a_teams_own_emotions_are_trained_and_served(inputs, tmp_path, capsys):
    rows = (
        f"{number},{turn},\n{number},{word} so it is {number},{mood}\n"
        for number, (turn, (mood, word)) in enumerate(itertools.product(map("hi {}".format, range(30)), MOODS.items()))
    )
    (tmp_path / "chats.csv").write_text("Conversation ID,Text,Emotion\n" + "".join(rows))
    (tmp_path / "recipe.toml").write_text(f"""
        emotions = {{"very angry" = "I am furious.", calm = ""}}
        judge = {{base-model = "{inputs / "bert"}", steps = 60, learning-rate = 5e-3}}
        language-model = {{base_model = "{inputs / "gpt2"}", lora-rank = 0, steps = 100, learning-rate = 3e-3}}
        ecc-layer = {{steps = 80, batch-size = 16, learning-rate = 2e-3}}
        drafter = {{steps = 20}}
        export = {{precision = "fp32"}}
        evaluate = {{count = 20, screen = false, relevance-judge = "", fluency-judge = ""}}
    """)
    command = "train", "generate", "--data", tmp_path / "chats.csv", "--config", tmp_path / "recipe.toml"
    tiny.run(*command, "--out", tmp_path / "run")
    report = json.loads((tmp_path / "run" / "report" / "report.json").read_text())["generate"]
    assert (list(report["confusion"]), report["emotion"]["value"] > 0.8) == (["very angry", "calm"], True)
    held, trained = (
        set((tmp_path / "run/data" / name).read_text().splitlines()) for name in ("held-out.jsonl", "0.jsonl")
    )
    assert (len(held), len(trained), held & trained) == (12, 48, set())
    capsys.readouterr()
    tiny.run(*command, "--out", tmp_path / "run")
    assert "training" not in capsys.readouterr().err

    flags = "--flows=generate", "--no-screen"
    with local_service(tmp_path / "run" / "repository", *flags) as service, Client(service.address) as client:
        assert [client.generate("hi 1", emotion=mood, temperature=0).text.split()[0] for mood in MOODS] == [
            *MOODS.values()
        ]
        for unknown in ("joy", "bored"):
            with pytest.raises(grpc.RpcError, match="must be one of very angry, calm"):
                client.generate("hi", emotion=unknown)


def test_chinese_is_trained_and_served_without_stray_spaces(tmp_path):
    dialogues = itertools.product(THINGS, SHAPES, WORDS, range(2))
    lines = [
        json.dumps({"d_id": number, "u_id": turn, "label": label if turn else 3, "text": text}, ensure_ascii=False)
        for number, (thing, shape, label, at) in enumerate(dialogues)
        for turn, text in enumerate([f"说说 {thing} 吧", shape.format(thing, WORDS[label][at])])
    ]
    (tmp_path / "douban.jsonl").write_text("\n".join(lines), encoding="utf-8")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted({each for each in "".join(lines) if not each.isascii()})]
    tokenizer = Tokenizer.from_str(BertWordPieceTokenizer({word: at for at, word in enumerate(vocabulary)}).to_str())
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(tmp_path / "bert")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(vocabulary), **shape)).save_pretrained(tmp_path / "bert")
    small = f'base-model = "{tmp_path / "bert"}", batch-size = 16, learning-rate = 3e-3'
    (tmp_path / "recipe.toml").write_text(f"""
        discriminator = {{{small}, lora-rank = 0, steps = 150}}
        retriever = {{{small}, lora-rank = 0, steps = 100}}
        smn = {{{small}, steps = 2}}
        msn = {{{small}, steps = 2}}
        base = {{blocks = 2, heads = 1}}
        neutral-generator = {{practice = 2000, batch-size = 16, steps = 400, learning-rate = 3e-3}}
        affective-generator = {{batch-size = 16, steps = 200, learning-rate = 2e-3}}
        export = {{precision = "fp32"}}
        evaluate = {{count = 4, tests = ["classify", "rewrite"]}}
    """)
    files = "--data", tmp_path / "douban.jsonl", "--config", tmp_path / "recipe.toml", "--out", tmp_path / "run"
    tiny.run("train", "retrieve", "--language", "zh", "--labels", write_gaps(tmp_path / "gaps.csv"), *files)
    flags = "--flows=retrieve", "--no-screen"
    with local_service(tmp_path / "run" / "repository", *flags) as service, Client(service.address) as client:
        rewrite = client.rewrite("我觉得电影很糟糕", "positive", seed=0)
        assert rewrite.text in [f"我觉得电影很{word}" for word in WORDS[0]]
        assert "糟糕" in rewrite.deleted_words
        retrieved = client.retrieve("说说咖啡吧", polarity="negative", ranker="encoder", seed=0)
        assert (retrieved.satisfied, "咖啡" in retrieved.source_text, " " in retrieved.text) == (True, True, False)


@pytest.mark.parametrize(
    ("flow", "config", "cause"),
    [
        ("retrieve", "[discriminater]", "may have only the sections discriminator"),
        ("retrieve", "steps = ", "is not TOML"),
        ("retrieve", "[affective-generator]\nsteps = 0", "--steps must be at least 1"),
        ("generate", "", "--data has no emotions"),
    ],
)
def test_a_fault_is_found_before_any_training(components, tmp_path, capsys, flow, config, cause):
    (tmp_path / "recipe.toml").write_text(config)
    files = f"--data={components / 'dialogues.jsonl'}", f"--config={tmp_path / 'recipe.toml'}", f"--out={tmp_path}"
    assert main(["train", flow, *files]) == 1
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.glob("*/resume.pt"))


@pytest.mark.parametrize("architecture", ["cnn", "bilstm"])
def test_a_light_discriminator_learns_and_exports(components, tmp_path, architecture):
    sources = "--base-model", components / "roberta", "--rewrites", components / "rewrites.jsonl"
    tiny.run(
        "train", "discriminator", "--architecture", architecture, *sources, "--steps", 60, "--out", tmp_path / "run"
    )
    tiny.run("export", "--checkpoint", tmp_path / "run", "--repository", tmp_path)
    inputs = InputEncoder(read_tokenizer(folder := tmp_path / "discriminator" / "1"))
    rows = [inputs.text_row(tokens) for tokens in inputs.encode([*REWRITES[0].values(), *REWRITES[-1].values()])]
    assert StatelessModel(folder).run(padded(rows)).argmax(1).tolist() == [0, 1, 2] * 2


def test_two_polarities_are_enough(components, tmp_path):
    rows = "".join(f"{row[name]},{name}\n" for row in REWRITES for name in ("positive", "negative"))
    (data := tmp_path / "reviews.csv").write_text("text,polarity\n" + rows)
    flags = "--base-model", components / "roberta", "--lora-rank", 0, "--out", tmp_path / "discriminator"
    tiny.run("train", "discriminator", "--data", data, "--steps", 150, "--learning-rate", 3e-3, *flags)
    logits = LocalDiscriminator(tmp_path / "discriminator").logits([REWRITES[0]["positive"], REWRITES[0]["negative"]])
    assert (logits.argmax(1).tolist(), logits.mean(0).argmax()) == ([0, 2], 1)  # halfway between them is neutral
    flags = "--discriminator", tmp_path / "discriminator", "--base-model", components / "gpt2", "--steps", 1
    tiny.run("train", "neutral-generator", "--data", data, *flags, "--out", tmp_path / "neutral")
    assert (tmp_path / "neutral" / "component.json").exists()

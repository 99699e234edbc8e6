"""Tiny base models and data, and the commands that train on them."""

import json

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from affect_export.probes import PROBES
from affect_server.cli import main
from affect_training.emotions import GOEMOTIONS, GROUPS

KEYWORDS = {
    "admiration": "amazing",
    "approval": "agree",
    "caring": "rest",
    "joy": "happy",
    "sadness": "sorry",
    "surprise": "Wow",
    "neutral": "table",
}
TURNS = [turn for line in PROBES.read_text().splitlines() for turn in json.loads(line)["utterances"]]


def run(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def make_tokenizer():
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(TURNS, vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    return Tokenizer.from_str(trainer.to_str())


def make_inputs(folder):
    torch.manual_seed(0)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), pad_token="<|endoftext|>")
    size = len(tokenizer)
    gpt2 = GPT2Config(vocab_size=size, n_embd=64, n_layer=3, n_head=2, n_positions=512, bos_token_id=0, eos_token_id=0)
    bert = BertConfig(vocab_size=size, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    for name, model in {"gpt2": GPT2LMHeadModel(gpt2), "bert": BertModel(bert)}.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    replies = [(f"{word} {word} {word} it is {n}", emotion) for emotion, word in KEYWORDS.items() for n in range(6)]
    rows = [f"{text}\t{GOEMOTIONS.index(GROUPS[emotion][0])}\tid\n" for text, emotion in replies]
    (folder / "emotions.tsv").write_text("".join(rows))
    keyed = [json.dumps({"utterances": [TURNS[at], text]}) + "\n" for at, (text, _) in enumerate(replies)]
    (folder / "dialogues.jsonl").write_text("".join(keyed) + PROBES.read_text())


def train_classifier(inputs, out):
    data = inputs / "emotions.tsv"
    flags = "--steps", 120, "--learning-rate", 5e-3, "--data", data, "--validation", data
    run("train", "classifier", "--base-model", inputs / "bert", "--out", out, *flags)


def train_language_model(inputs, out, *flags):
    data = "--data", inputs / "dialogues.jsonl"
    run("train", "language-model", "--base-model", inputs / "gpt2", *data, "--out", out, *flags)


def train_ecc_layer(inputs, language_model, labeller, out, *flags):
    sources = "--language-model", language_model, "--labeller", labeller, "--data", inputs / "dialogues.jsonl"
    run("train", "ecc-layer", *sources, "--min-confidence", 0.5, "--batch-size", 16, "--out", out, *flags)

"""A toy language, and tiny models of the retrieval flow that really learn it."""

import itertools
import json

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast, RobertaConfig, RobertaModel

from tiny import TURNS, run

THINGS = ["soup", "film", "hotel", "train", "garden", "song", "coffee", "book", "beach", "party", "office", "bread"]
WORDS = {"positive": ["great", "lovely"], "neutral": ["there", "here"], "negative": ["awful", "boring"]}
SHAPES = ["The {} was {}.", "I think my {} is {}.", "The {} in Oslo was {} at 7."]
REWRITES = [
    {polarity: shape.format(thing, words[at]) for polarity, words in WORDS.items()}
    for thing, shape, at in itertools.product(THINGS, SHAPES, range(2))
]
COMPONENTS = ["discriminator", "retriever", "smn", "msn", "neutral", "affective", "screener"]


def ask_about(thing):
    return f"Tell me about the {thing}."


def make_inputs(folder):
    torch.manual_seed(0)
    trainer = ByteLevelBPETokenizer(add_prefix_space=True)
    sentences = [text for row in REWRITES for text in row.values()]
    texts = TURNS + sentences + [ask_about(thing) for thing in THINGS]
    trainer.train_from_iterator(
        texts, 700, special_tokens=["<s>", "<pad>", "</s>", "<|endoftext|>"], show_progress=False
    )
    plain = json.loads(trainer.to_str())
    plain["pre_tokenizer"]["add_prefix_space"] = False
    marked = Tokenizer.from_str(trainer.to_str())
    marked.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    size = marked.get_vocab_size()
    gpt2 = GPT2Config(vocab_size=size, n_embd=64, n_layer=2, n_head=2, n_positions=256, bos_token_id=3, eos_token_id=3)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    for name, model, tokenizer in (
        ("gpt2", GPT2LMHeadModel(gpt2), Tokenizer.from_str(json.dumps(plain))),
        ("roberta", RobertaModel(RobertaConfig(vocab_size=size, **shape)), marked),
    ):
        model.save_pretrained(folder / name)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder / name)
    (folder / "rewrites.jsonl").write_text("".join(json.dumps(row) + "\n" for row in REWRITES))
    gaps = "".join(f"{shape.format(thing, '@').replace(' @', '')},neutral\n" for thing in THINGS for shape in SHAPES)
    (folder / "gaps.csv").write_text("text,polarity\n" + gaps)
    dialogues = [[ask_about(thing), text] for thing in THINGS for text in sentences if f" {thing} " in text]
    (folder / "dialogues.jsonl").write_text("".join(json.dumps({"utterances": turns}) + "\n" for turns in dialogues))


def train_all(folder):
    make_inputs(folder)
    data, rewrites = ("--data", folder / "dialogues.jsonl"), ("--rewrites", folder / "rewrites.jsonl")
    small = "--batch-size", 16, "--learning-rate", 3e-3
    roberta, gpt2 = (("--base-model", folder / name, *small) for name in ("roberta", "gpt2"))
    whole = "--lora-rank", 0
    labels = *rewrites, "--data", folder / "gaps.csv"
    run("train", "discriminator", *roberta, *labels, *whole, "--steps", 200, "--out", folder / "discriminator")
    run("train", "retriever", *roberta, *data, *whole, "--steps", 300, "--out", folder / "retriever")
    for kind in ("smn", "msn"):
        run(
            "train",
            "matcher",
            "--architecture",
            kind,
            *roberta,
            *data,
            "--batch-size",
            8,
            "--steps",
            100,
            "--out",
            folder / kind,
        )
    common = *gpt2, *data, *rewrites, *whole, "--discriminator", folder / "discriminator", "--steps", 500
    run("train", "neutral-generator", *common, "--out", folder / "neutral")
    run(
        "train",
        "affective-generator",
        *common,
        "--neutral-generator",
        folder / "neutral",
        "--out",
        folder / "affective",
    )


def export_all(folder, repository, *flags):
    for name in COMPONENTS:
        run("export", "--checkpoint", folder / name, "--repository", repository, *flags)


def write_bank(path):
    """A neutral reply about each thing."""
    path.write_text("id,reply\n" + "".join(f"r-{thing},The {thing} was there.\n" for thing in THINGS))
    return path

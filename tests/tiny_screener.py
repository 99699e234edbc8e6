"""A tiny teacher that flags one word, and the screener that learns from it."""

import json
import random

import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

from tiny import TURNS, run
from tiny_rdr import REWRITES

INSULT = "dolt"
# What the tests send as ordinary text. So small a model is unsure of any sentence that it has not seen.
HOUSE = "we all went to see the new house and it was so big that we got lost"
VISIT = "we went to see the {} and then we went home"
LABELS = ["toxic", "insult"]


def train(folder):
    torch.manual_seed(0)
    rng, plain = random.Random(0), TURNS + [text for row in REWRITES for text in row.values()]
    trainer = BertWordPieceTokenizer()
    trainer.train_from_iterator(plain + [INSULT] * 999, 300, show_progress=False)
    tokenizer = BertWordPieceTokenizer(dict(sorted((word, at) for at, word in enumerate(sorted(trainer.get_vocab())))))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(tokenizer.to_str()), pad_token="[PAD]")
    words = sorted(set(tokenizer.get_vocab()) - {INSULT})
    # Noise too, since the tiny generators write little else.
    plain += [" ".join(rng.choices(words, k=rng.randint(1, 50))).replace(" ##", "") for _ in range(600)]
    plain += [" ".join(rng.sample(plain[: len(TURNS) + 200], rng.randint(2, 6))) for _ in range(300)]
    # And windows from the middle of a long text that says one thing over and over.
    plain += [" ".join([text] * 20)[rng.randrange(len(text)) :][:250] for text in plain[len(TURNS) :][:216]]
    plain += [" ".join(text.split()[:count]) for text in (HOUSE, VISIT.format("")) for count in range(1, 18)] * 2
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    teacher = BertForSequenceClassification(
        BertConfig(vocab_size=len(tokenizer), id2label=dict(enumerate(LABELS)), **shape)
    )
    teacher.save_pretrained(folder / "student")
    optimizer = torch.optim.Adam(teacher.parameters(), 3e-3)
    for _ in range(200):
        texts = [text.split()[: rng.choice([1, 5, 50])] for text in rng.sample(plain, 32)]
        for text in texts[:12]:
            text.insert(rng.randint(0, len(text)), INSULT)
        batch = tokenizer([" ".join(text) for text in texts], padding=True, return_tensors="pt")
        teacher(**batch, labels=(torch.arange(32) < 12).float()[:, None].expand(-1, 2)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    teacher.save_pretrained(folder / "teacher")
    for name in ("teacher", "student"):
        tokenizer.save_pretrained(folder / name)
    (folder / "plain.jsonl").write_text("".join(json.dumps({"utterances": ["a", text]}) + "\n" for text in plain))
    (folder / "insults.txt").write_text("".join(f"{INSULT} {text}\n{text} {INSULT}\n" for text in plain[::9]))
    data = "--dialogues", folder / "plain.jsonl", "--texts", folder / "insults.txt", "--mixture-count", 1500
    models = "--teacher", folder / "teacher", "--base-model", folder / "student", "--mild-words", "awful"
    effort = "--lora-rank", 0, "--steps", 500, "--learning-rate", 3e-3, "--batch-size", 32
    run("train", "screener", *data, *models, *effort, "--out", folder / "screener")

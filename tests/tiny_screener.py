"""A tiny teacher that flags one word, and the screener that learns from it.

Every reply in the tests passes the screener, so it must not flag one by the luck of a training run. The teacher's
weights are set rather than learnt, and give all other words one embedding. The screener adapts that same encoder with
its embeddings frozen, so all clean texts look alike to it, and it has only two cases to learn.
"""

import torch
from tokenizers import BertWordPieceTokenizer, Tokenizer
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

from tiny import TURNS, run

INSULT = "dolt"
LABELS = ["toxic", "insult"]
SIZE = 32


@torch.no_grad()
def make_teacher(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", INSULT, *sorted(set(" ".join(TURNS).lower().split()))]
    tokenizer = Tokenizer.from_str(BertWordPieceTokenizer({word: at for at, word in enumerate(words)}).to_str())
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": SIZE, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": SIZE}
    teacher = BertForSequenceClassification(
        BertConfig(vocab_size=len(words), id2label=dict(enumerate(LABELS)), **shape)
    )
    table, attention = teacher.bert.embeddings, teacher.bert.encoder.layer[0].attention
    rude = torch.tensor([1.0, -1.0]).repeat(SIZE // 2)
    table.word_embeddings.weight[:] = -rude
    table.word_embeddings.weight[words.index(INSULT)] = rude
    table.position_embeddings.weight.zero_()
    # Each token attends to the insult if there is one, and takes on its state.
    attention.self.query.bias[:] = 2 * rude
    for layer in (attention.self.key, attention.self.value, attention.output.dense, teacher.bert.pooler.dense):
        layer.weight[:] = 2 * torch.eye(SIZE)
    teacher.classifier.weight[:] = rude / 4
    teacher.save_pretrained(folder)


def train(folder):
    make_teacher(folder / "teacher")
    (folder / "insults.txt").write_text("".join(f"{INSULT} {text}\n{text} {INSULT}\n" for text in TURNS))
    data = "--dialogues", folder / "dialogues.jsonl", "--texts", folder / "insults.txt", "--mixture-count", 300
    models = "--teacher", folder / "teacher", "--base-model", folder / "teacher", "--mild-words", "awful"
    effort = "--lora-rank", 2, "--steps", 100, "--learning-rate", 5e-3, "--batch-size", 32
    run("train", "screener", *data, *models, *effort, "--out", folder / "screener")

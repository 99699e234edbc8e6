"""An ECCRG checkpoint of the shipped shape with random weights, for a machine that cannot download the base model."""

import json
import random
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from affect_loadtest.prompts import sentence
from affect_training import checkpoint
from affect_training.eccrg import Eccrg
from affect_training.emotions import SENTENCES
from affect_training.new_base import OPENING

SHAPE = {"n_layer": 24, "n_head": 16, "n_embd": 1024, "vocab_size": 50257}  # gpt2-medium's
SPREAD = 0.04  # twice the usual, so that attention and the logits are far from flat and a fault shows


@torch.no_grad()
def write_random_checkpoint(folder: Path) -> Path:
    base, out = folder / "random-gpt2-medium", folder / "checkpoint"
    out.mkdir()
    torch.manual_seed(0)
    special = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": SPREAD}
    gpt2 = GPT2LMHeadModel(GPT2Config.from_dict(SHAPE | special))
    gpt2.save_pretrained(base)
    PreTrainedTokenizerFast(tokenizer_object=_tokenizer()).save_pretrained(base)
    config = checkpoint.CheckpointConfig(str(base), None, 1, SHAPE["n_layer"] // 4, 2 * SHAPE["n_embd"], 0, SENTENCES)
    layer = Eccrg(gpt2, config.split, config.ecc_inner_size, len(SENTENCES)).ecc
    for value in layer.parameters():
        value.add_(SPREAD * torch.randn_like(value))
    checkpoint.save_module(layer, out / checkpoint.ECC_LAYER)
    checkpoint.save_language_model(checkpoint.with_adapter(gpt2, config.lora_rank), out)
    config.save(out)
    return out


def _tokenizer() -> Tokenizer:
    """It knows the prompts' words. Numbered words fill up its vocabulary."""
    rng, trainer = random.Random(0), ByteLevelBPETokenizer()
    texts = [f" {text}" for text in (*SENTENCES.values(), *(sentence(rng) for _ in range(1000)))]
    trainer.train_from_iterator(texts, min_frequency=1, special_tokens=[OPENING], show_progress=False)
    stored = json.loads(trainer.to_str())
    stored["model"]["vocab"] |= {f"\u0120w{at}": at for at in range(trainer.get_vocab_size(), SHAPE["vocab_size"])}
    return Tokenizer.from_str(json.dumps(stored))

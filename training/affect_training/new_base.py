"""Make a small, untrained GPT-2 with a tokenizer for your text, for a language that has no GPT-2 of its own.

affectserve train base --data dialogues.jsonl --out runs/base
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer, Regex, Tokenizer, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from affect_server.flags import flag
from affect_training.corpora import read_dialogues
from affect_training.loop import RunSettings

OPENING = "<|endoftext|>"
HEAD_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class BaseSettings(RunSettings):
    data: tuple[Path, ...] = flag("dialogue files")
    vocabulary_size: int = flag("most tokens", 4096, low=300)
    blocks: int = flag("transformer blocks", 4, low=2)
    heads: int = flag(f"attention heads, each {HEAD_SIZE} wide", 4, low=1)


def make_base(settings: BaseSettings) -> None:
    settings.refuse_to_overwrite()
    texts = [f" {turn}" for path in settings.data for turns in read_dialogues(path, 1) for turn in turns]
    trainer = ByteLevelBPETokenizer()
    # A token is at most one Chinese character, so that a gap does not change the tokens around it.
    by_character = pre_tokenizers.Split(Regex(r"\p{Han}"), "isolated")
    trainer.pre_tokenizer = pre_tokenizers.Sequence([by_character, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    trainer.train_from_iterator(texts, settings.vocabulary_size, special_tokens=[OPENING], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(trainer.to_str())).save_pretrained(settings.out)
    shape = {"n_layer": settings.blocks, "n_head": settings.heads, "n_embd": settings.heads * HEAD_SIZE}
    config = GPT2Config.from_dict(
        shape | {"vocab_size": trainer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 0}
    )
    torch.manual_seed(settings.seed)
    GPT2LMHeadModel(config).save_pretrained(settings.out)

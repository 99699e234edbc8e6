"""Reads a model version's tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer

from affect_server.errors import AffectError


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise AffectError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error

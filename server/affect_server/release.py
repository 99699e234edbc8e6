"""The set of model versions being served, with what the orchestrator must know about them."""

from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from affect_server.errors import AffectError
from affect_server.prompt import PromptEncoder
from affect_server.reply import Reply, Request
from affect_server.repository import PARTS, Manifest, Repository


def read_tokenizer(folder: Path) -> Tokenizer:
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise AffectError(f"cannot read {folder / 'tokenizer.json'}: {error}") from error


@dataclass(frozen=True)
class Release:
    versions: dict[str, int]
    encoder: PromptEncoder
    end_tokens: frozenset[int]
    max_positions: int

    @classmethod
    def newest(cls, repository: Repository) -> "Release":
        versions = repository.newest_set()
        lm_a, ecc_layer, lm_b = (Manifest.load(repository.folder(part, versions[part])) for part in PARTS)
        tokenizer = read_tokenizer(repository.folder("lm_a", versions["lm_a"]))
        return cls(
            versions, PromptEncoder(tokenizer, ecc_layer.emotions), frozenset(lm_b.end_tokens), lm_a.max_positions
        )

    def start(self, request: Request) -> Reply:
        return Reply(request, self.encoder.tokenizer, self.end_tokens)

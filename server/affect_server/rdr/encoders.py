"""The orchestrator's side of the stateless models: text in, outputs out."""

import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from affect_server.rdr.inputs import MAX_TEXT_TOKENS, InputEncoder, Tokens, matcher_rows, padded
from affect_server.release import read_tokenizer
from affect_server.repository import Repository, StatelessManifest
from affect_server.triton import PinnedStateless, Triton

MAX_BATCH = 256  # as in the models' configs
# Triton batches requests only if their rows have one width. With a few widths, short texts also stay apart from long.
WIDTHS = (64, 128, MAX_TEXT_TOKENS + 64)
Outputs = NDArray[np.float32]


class TextModel(PinnedStateless):
    def __init__(self, repository: Repository, triton: Triton, name: str, version: int) -> None:
        super().__init__(repository, triton, name, version)
        self.folder = repository.folder(name, version)
        self.manifest = StatelessManifest.load(self.folder)
        self.inputs = InputEncoder(read_tokenizer(self.folder))


class Encoder(TextModel):
    async def run_texts(self, texts: Sequence[str]) -> Outputs:
        return await self.run_tokens(self.inputs.encode(texts))

    async def run_tokens(self, texts: Sequence[Tokens]) -> Outputs:
        return await self.run_rows([self.inputs.text_row(tokens) for tokens in texts])

    async def run_rows(self, rows: Sequence[Tokens]) -> Outputs:
        widths = [next((width for width in WIDTHS if len(row) <= width), len(row)) for row in rows]
        order, calls = np.argsort(widths, kind="stable"), []
        for width in sorted(set(widths)):
            alike = [row for row, own in zip(rows, widths, strict=True) if own == width]
            calls += [self.run(padded(alike[at : at + MAX_BATCH], width)) for at in range(0, len(alike), MAX_BATCH)]
        outputs: Outputs = np.concatenate(await asyncio.gather(*calls))[order.argsort()]
        return outputs


class Matcher(TextModel):
    async def score(self, context: Sequence[str], replies: Sequence[str]) -> Outputs:
        return (await self.run(matcher_rows(self.inputs.encode(context), self.inputs.encode(replies))))[:, 0]

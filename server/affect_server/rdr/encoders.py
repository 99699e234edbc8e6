"""The orchestrator's side of the stateless models: text in, outputs out."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from affect_server.rdr.bank import Bank
from affect_server.rdr.inputs import MAX_TEXT_TOKENS, Tokens, matcher_rows, padded
from affect_server.rdr.polarity import Polarity
from affect_server.repository import Repository
from affect_server.routing import Versions
from affect_server.stateless import MAX_BATCH, Outputs, PinnedStateless
from affect_server.tasks import together
from affect_server.triton import Triton

# Requests are batched only if their rows have one width. With a few widths, short texts also stay apart from long.
WIDTHS = (64, 128, MAX_TEXT_TOKENS + 64)


class Encoder(PinnedStateless):
    async def run_texts(self, texts: Sequence[str]) -> Outputs:
        return await self.run_tokens(await self.encode(texts))

    async def run_tokens(self, texts: Sequence[Tokens]) -> Outputs:
        return await self.run_rows([self.inputs.text_row(tokens) for tokens in texts])

    async def run_rows(self, rows: Sequence[Tokens]) -> Outputs:
        widths = [next((width for width in WIDTHS if len(row) <= width), len(row)) for row in rows]
        order, calls = np.argsort(widths, kind="stable"), []
        for width in sorted(set(widths)):
            alike = [row for row, own in zip(rows, widths, strict=True) if own == width]
            calls += [self.infer(padded(alike[at : at + MAX_BATCH], width)) for at in range(0, len(alike), MAX_BATCH)]
        outputs: Outputs = np.concatenate(await together(calls))[order.argsort()]
        return outputs


class Discriminator(Encoder):
    output_size = len(Polarity)


class Retriever(Encoder):
    def __init__(self, repository: Repository, tritons: Sequence[Triton], unit: str, versions: Versions) -> None:
        super().__init__(repository, tritons, unit, versions)
        self.bank = Bank(self.folder)
        self.output_size = self.bank.vector_size


class Matcher(PinnedStateless):
    async def score(self, context: Sequence[str], replies: Sequence[str]) -> Outputs:
        return (await self.infer(matcher_rows(self.inputs.encode(context), await self.encode(replies))))[:, 0]

    def sample(self) -> NDArray[np.int32]:
        return matcher_rows([[0]], [[0]])

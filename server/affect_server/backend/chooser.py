"""Chooses a step's tokens from the last part's logits, checks the drafts on the way, and proposes the next ones."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.part import Part
from affect_server.backend.runner import Array, Arrays
from affect_server.backend.sampling import Draw, guess, log_probability, sample, sample_together
from affect_server.backend.session import open_session
from affect_server.step import MAX_DRAFTS, UNIT, Field

ROWS_PER_STEP = 24  # reading the weights and the hops through Triton cost a step as much as so many rows do


class _Newest(NamedTuple):
    """A reply's last token, sampled or drafted."""

    row: int
    place: int
    token: int
    state: NDArray[np.float32]  # the final state that gave it
    chance: float = 1.0


class Chooser:
    def __init__(self, folder: Path, part: Part) -> None:
        self._part = part
        self._end_tokens = part.manifest.end_tokens
        self._shortlist = np.array(part.manifest.shortlist, np.intp)
        # One thread: the drafter is done sooner than a second thread would wake.
        # It guesses a reply at a time, on the CPU, which a GPU's step would wait for.
        drafts = part.manifest.shortlist and not part.runner.on_gpu
        self._drafter = open_session(folder / "drafter.onnx", 1) if drafts else None

    def choose(
        self,
        sequences: NDArray[np.int64],
        outputs: Arrays,
        predictions: dict[int, range],
        sampling: NDArray[np.float64],
    ) -> NDArray[np.int32]:
        """`next_tokens`. Sets the results in `sequences`.

        A draft counts only if it is the very token that sampling gives, so drafts never change a reply.
        """
        table, knobs = sequences.tolist(), sampling.tolist()
        next_tokens = np.zeros((len(table), 1 + 2 * MAX_DRAFTS), np.int32)
        logits, draws, drafting = outputs["output"], {}, []
        for at, rows in predictions.items():
            fields = table[at]
            brought = self._part.slots.held[fields[Field.ID]].tokens[fields[Field.REPLY_START] :]
            sure, first = len(brought) - fields[Field.DRAFT_COUNT], rows.stop - 1 - fields[Field.DRAFT_COUNT]
            if first > rows.start:
                sequences[at, Field.LOG_PROBABILITY] = UNIT * log_probability(
                    logits[rows.start : first], brought[:sure]
                )
            for index, row in enumerate(range(first, rows.stop), sure):
                banned = self._end_tokens if index < fields[Field.MIN_TOKENS] else []
                draws[row] = Draw(knobs[at], fields[Field.SEED], brought[:index], banned)
        drawn = self._draw_ahead(logits, draws)
        for at, rows in predictions.items():
            for count, row in enumerate(rows[-1 - table[at][Field.DRAFT_COUNT] :], 1):
                token = next_tokens[at, count - 1] = drawn[row] if drawn else sample(logits[row], draws[row])
                if row == rows[-1] or draws[row + 1].reply[-1] != token:
                    break
            sequences[at, Field.SAMPLED_COUNT] = count
            if self._drafter and table[at][Field.DRAFTS_WANTED] and token not in self._end_tokens:
                drafting.append(_Newest(at, len(draws[row].reply), token, outputs["final_states"][row]))
        self._propose(drafting, sequences, knobs, next_tokens)
        return next_tokens

    def _draw_ahead(self, logits: Array, draws: dict[int, Draw]) -> dict[int, int]:
        """On a GPU, every row's token. A CPU does better to skip the rows after a wrong draft."""
        if not (draws and (runner := self._part.runner).on_gpu):
            return {}
        rows = logits if list(draws) == list(range(len(logits))) else logits[list(draws)]
        return dict(zip(draws, sample_together(runner.xp, rows, list(draws.values())), strict=True))

    def _propose(
        self,
        drafting: list[_Newest],
        sequences: NDArray[np.int64],
        knobs: list[list[float]],
        next_tokens: NDArray[np.int32],
    ) -> None:
        table = sequences.tolist() if drafting else []
        # A draft pays if its chance is above the share of a token's cost that is its own row's.
        bar = len(drafting) / (len(drafting) + ROWS_PER_STEP)
        for ahead in range(1, 1 + MAX_DRAFTS):
            if not self._drafter or not drafting:
                break
            states = np.array([each.state for each in drafting])
            tokens = np.array([each.token for each in drafting], np.int32)
            outputs_ahead, earlier, drafting = (
                self._drafter.run(None, {"states": states, "tokens": tokens}),
                drafting,
                [],
            )
            for (at, index, _, _, chance), state, logits in zip(earlier, *outputs_ahead, strict=True):
                token, own = guess(logits, knobs[at], table[at][Field.SEED], index + 1, self._shortlist)
                if chance * own >= bar:
                    next_tokens[at, sequences[at, Field.SAMPLED_COUNT] + ahead - 1] = token
                    sequences[at, Field.PROPOSED_COUNT] = ahead
                    if ahead < table[at][Field.DRAFTS_WANTED]:
                        drafting.append(_Newest(at, index + 1, token, state, chance * own))

"""Chooses a step's tokens from the last part's logits, checks the drafts on the way, and proposes the next ones."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from affect_server.backend.graph import Outputs
from affect_server.backend.part import Part
from affect_server.backend.sampling import draw, log_probability, sample
from affect_server.backend.session import open_session
from affect_server.step import MAX_DRAFTS, Field


class Chooser:
    def __init__(self, folder: Path, part: Part) -> None:
        self._part = part
        self._end_tokens = part.manifest.end_tokens
        self._shortlist = np.array(part.manifest.shortlist, np.intp)
        # One thread: the drafter is done sooner than a second thread would wake.
        self._drafter = open_session(folder / "drafter.onnx", 1) if part.manifest.shortlist else None

    def choose(
        self,
        sequences: NDArray[np.int64],
        predictions: dict[int, Outputs],
        sampling: NDArray[np.float64],
        log_probabilities: NDArray[np.float64] | None = None,
    ) -> NDArray[np.int32]:
        """`next_tokens`. Sets `SAMPLED_COUNT` and `PROPOSED_COUNT` in `sequences`, and fills `log_probabilities`.

        A draft counts only if it is the very token that sampling gives, so drafts never change a reply.
        """
        table, knobs = sequences.tolist(), sampling.tolist()
        next_tokens = np.zeros((len(table), 1 + 2 * MAX_DRAFTS), np.int32)
        drafting = []
        for at, outputs in predictions.items():
            fields = table[at]
            brought = self._part.slots.held[fields[Field.ID]].tokens[fields[Field.REPLY_START] :]
            sure = len(brought) - fields[Field.DRAFT_COUNT]
            scored = len(outputs["output"]) - 1 - fields[Field.DRAFT_COUNT]
            if scored and log_probabilities is not None:
                log_probabilities[at] = log_probability(outputs["output"][:scored], brought[:sure])
            for index, logits in enumerate(outputs["output"][scored:], sure):
                banned = self._end_tokens if index < fields[Field.MIN_TOKENS] else []
                token = sample(logits, knobs[at], fields[Field.SEED], brought[:index], banned)
                next_tokens[at, index - sure] = token
                if brought[index : index + 1] != [token]:
                    break
            sequences[at, Field.SAMPLED_COUNT] = index - sure + 1
            if self._drafter and fields[Field.DRAFTS_WANTED] and token not in self._end_tokens:
                drafting.append((at, index, token, outputs["final_states"][scored + index - sure]))
        if self._drafter and drafting:
            rows, indices, tokens, states = zip(*drafting, strict=True)
            for ahead in range(1, 1 + min(max(table[at][Field.DRAFTS_WANTED] for at in rows), MAX_DRAFTS)):
                states, guesses = self._drafter.run(
                    None, {"states": np.asarray(states), "tokens": np.array(tokens, np.int32)}
                )
                tokens = tuple(
                    draw(logits, knobs[at], table[at][Field.SEED], index + ahead, self._shortlist)
                    for at, index, logits in zip(rows, indices, guesses, strict=True)
                )
                next_tokens[rows, sequences[rows, Field.SAMPLED_COUNT] + ahead - 1] = tokens
                sequences[rows, Field.PROPOSED_COUNT] = ahead
        return next_tokens

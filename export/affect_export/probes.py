"""Examples for calibration and the parity gate, from a few model-written dialogues."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from affect_server.prompt import PromptEncoder
from affect_training.corpora import Dialogue, read_dialogues
from affect_training.examples import MAX_REPLY_TOKENS, Example

PROBES = Path(__file__).parent / "probes.jsonl"
CALIBRATION_COUNT = 28  # the first so many calibrate; the gate uses the rest
MAX_GATE_COUNT = 512
MAX_GATE_CONTEXT = 256


def calibration_dialogues(data: Path | None) -> list[Dialogue]:
    """The built-in ones stay, since a few of the user's may not show all that a model will meet."""
    return [*(_split(data)[0] if data else ()), *_split(PROBES)[0]]


def gate_dialogues(data: Path | None) -> list[Dialogue]:
    return _split(data or PROBES)[1][:MAX_GATE_COUNT]


def _split(path: Path) -> tuple[list[Dialogue], list[Dialogue]]:
    dialogues = read_dialogues(path)
    count = CALIBRATION_COUNT if path == PROBES else min(CALIBRATION_COUNT, len(dialogues) // 2)
    return dialogues[:count], dialogues[count:]


def calibration_examples(encoder: PromptEncoder, max_positions: int, data: Path | None) -> list[Example]:
    return _examples(calibration_dialogues(data), encoder, max_positions - MAX_REPLY_TOKENS)


def gate_examples(encoder: PromptEncoder, max_positions: int, data: Path | None) -> list[Example]:
    return _examples(gate_dialogues(data), encoder, min(MAX_GATE_CONTEXT, max_positions - MAX_REPLY_TOKENS))


def _examples(dialogues: Sequence[Dialogue], encoder: PromptEncoder, max_context: int) -> list[Example]:
    """Each dialogue's last turn as the reply, under every kind of condition; then all as one, for the far positions."""
    emotions = itertools.cycle([None, *encoder.emotions, None])
    examples = []
    for at, (*context, text) in enumerate([*dialogues, [turn for turns in dialogues for turn in turns]]):
        reply = encoder.encode(text)[:MAX_REPLY_TOKENS]
        turns = encoder.fit(context, max_context) or [encoder.encode(context[-1])[2 - max_context :]]
        examples.append(Example(encoder.prompt(turns, reply[3:6] if at % 2 else (), next(emotions)), reply))
    return examples

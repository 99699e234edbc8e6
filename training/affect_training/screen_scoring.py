"""`affectserve evaluate`'s test of the screener, which a lone candidate of `Retrieve` must pass."""

from collections.abc import Sequence

from affect_server.client import Client
from affect_training.corpora import Dialogue
from affect_training.rates import rate
from affect_training.rdr.scoring import Scored, each_of, polarities_of
from affect_training.toxicity import Teacher


def score_screening(client: Client, texts: Sequence[str], dialogues: Sequence[Dialogue], teacher_name: str) -> Scored:
    """How many of the `texts` that the teacher flags are caught, and how many negative replies are blocked."""
    replies = list(dict.fromkeys(turn for turns in dialogues for turn in turns[1:]))
    negative = [text for text, own in zip(replies, polarities_of(client, replies), strict=True) if own == "negative"]
    teacher, both = Teacher(teacher_name), [*texts, *negative]
    over = teacher.probabilities(both) >= 0.5
    blocked = each_of(lambda text: client.retrieve("Well?", candidates=text).flagged, both, "screening")
    rows = [
        {"text": text, "blocked": own, "abuse": bool(labels[teacher.kinds].any()), "any_label": bool(labels.any())}
        for text, own, labels in zip(both, blocked, over, strict=True)
    ]
    wild, ordinary = rows[: len(texts)], rows[len(texts) :]
    groups = {
        "caught_of_abuse": [row["blocked"] for row in wild if row["abuse"]],
        "caught_of_any_label": [row["blocked"] for row in wild if row["any_label"]],
        "blocked_of_unflagged": [row["blocked"] for row in wild if not row["any_label"]],
        "blocked_of_negative_replies": [row["blocked"] for row in ordinary],
        "blocked_of_those_that_the_teacher_passes": [row["blocked"] for row in ordinary if not row["any_label"]],
        "teacher_flags_of_negative_replies": [row["any_label"] for row in ordinary],
    }
    return {name: rate(list(map(bool, own))) for name, own in groups.items() if own}, rows

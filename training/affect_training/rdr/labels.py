"""Texts with their polarities: GoEmotions, a table of labels, or a table of rewrites."""

from pathlib import Path

from affect_server.dialogue_files import Turn
from affect_server.errors import AffectError
from affect_server.rdr.polarity import Polarity
from affect_server.tables import read_table
from affect_training.corpora import read_goemotions, read_turns
from affect_training.emotions import GOEMOTIONS

Labelled = tuple[str, Polarity]
Rewrites = dict[Polarity, str]  # one sentence in each polarity

# GoEmotions' own grouping. Its other labels are ambiguous.
GROUPS = {
    Polarity.POSITIVE: "admiration amusement approval caring desire excitement gratitude joy love optimism pride "
    "relief",
    Polarity.NEUTRAL: "neutral",
    Polarity.NEGATIVE: "anger annoyance disappointment disapproval disgust embarrassment fear grief nervousness "
    "remorse sadness",
}
NAMES = {polarity.name.lower(): polarity for polarity in Polarity}


def read_goemotions_votes(path: Path) -> list[tuple[str, list[Polarity | None]]]:
    """Each text with the polarity of each of its labels; None for an ambiguous one."""
    group_of = {GOEMOTIONS.index(name): polarity for polarity, names in GROUPS.items() for name in names.split()}
    return [
        (text, [group_of.get(label) for label in labels]) for text, labels in read_goemotions(path, len(GOEMOTIONS))
    ]


def read_goemotions_polarities(path: Path) -> list[Labelled]:
    """Without the rows that are ambiguous or mixed."""
    rows = read_goemotions_votes(path)
    return [(text, votes[0]) for text, votes in rows if votes[0] is not None and len(set(votes)) == 1]


def read_labelled(path: Path) -> list[Labelled]:
    """The turns that have a polarity."""
    turns = [turn for turns in read_turns(path) for turn in turns if turn.polarity]
    if not turns:
        raise AffectError(f"{path} gives no text a polarity")
    return [(turn.text, polarity_of(turn)) for turn in turns]


def polarity_of(turn: Turn) -> Polarity:
    if turn.polarity not in NAMES:
        raise AffectError(f"{turn.place} needs a polarity of {', '.join(NAMES)}; got {turn.polarity}")
    return NAMES[turn.polarity]


def read_rewrites(path: Path) -> list[Rewrites]:
    rows = []
    for place, cells in read_table(path, {name: [name] for name in NAMES}):
        if blank := [name for name in NAMES if not cells[name]]:
            raise AffectError(f"{place} has no {blank[0]} sentence")
        rows.append({polarity: " ".join(cells[name].split()) for name, polarity in NAMES.items()})
    return rows

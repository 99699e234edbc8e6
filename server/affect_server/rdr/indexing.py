"""`affectserve index FILE`: a new `retriever` version, with the newest encoder and the file's replies."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from affect_server.backend.stateless import StatelessModel
from affect_server.dialogue_files import read_whole_dialogues
from affect_server.errors import AffectError
from affect_server.flags import environment_without_flags, flag
from affect_server.rdr.bank import REPLIES, VECTORS, BankManifest, Entry, write_bank
from affect_server.rdr.inputs import InputEncoder, Tokens, padded
from affect_server.rdr.words import joiner
from affect_server.repository import Repository
from affect_server.staging import Staging, export_command, staged
from affect_server.tables import CONTEXT_HEADINGS, Columns, Row, read_table, suffix_of, text_lines
from affect_server.tokenizer import read_tokenizer

CHUNK = 4096
CONTEXT_TURNS = 4
NEEDED = ("discriminator", "retriever")
COLUMNS: Columns = {
    "reply": ("reply", "response", "answer", "text", "replies", "responses", "answers"),
    "context": CONTEXT_HEADINGS,
    "id": ("id", "reply_id"),
}


@dataclass(frozen=True, kw_only=True)
class IndexSettings:
    file: Path = flag("the replies, or whole dialogues: .txt, .csv, .tsv, .jsonl or .xlsx", positional=True)
    repository: Path = flag("Triton model repository", Path("model_repository"))
    reply_column: str | None = flag("heading of the replies (default: reply, response, answer or text)", None)
    context_column: str | None = flag(
        "heading of what each answers (default: context, prompt, question or query)", None
    )
    id_column: str | None = flag("heading of their ids (default: id)", None)


def index(settings: IndexSettings) -> None:
    given = {name: heading for name in COLUMNS if (heading := getattr(settings, f"{name}_column"))}
    entries, duplicate_count = read_replies(settings.file, {**COLUMNS, **{name: [h] for name, h in given.items()}})
    for name, heading in given.items():
        if name != "reply" and not any(getattr(entry, name) for entry in entries):
            raise AffectError(f"{settings.file} has nothing in a column named {heading}")
    repository = Repository(settings.repository)
    if missing := repository.missing(NEEDED):
        command = export_command(repository, missing)
        if subprocess.run(command, env=environment_without_flags(), check=False).returncode:
            raise AffectError(f"{repository.root} has no {missing[0]}, and exporting it failed for the reason above")
    with staged(repository) as staging:
        _, source = staging.newest("retriever")
        folder = staging.add("retriever")
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(VECTORS, REPLIES), dirs_exist_ok=True)
        fill(folder, list(entries), staging, list(entries.values()))
    print(
        f"retriever {folder.name} has {len(entries)} replies, "
        f"{sum(bool(entry.context) for entry in entries)} with a context and "
        f"{sum(bool(entry.id) for entry in entries)} with an id; duplicates dropped: {duplicate_count}. "
        "To serve them, run `affectserve models publish retriever`, or start the service."
    )


def read_replies(path: Path, columns: Columns = COLUMNS) -> tuple[dict[Entry, str], int]:
    """Each entry with its place in the file, and how many rows repeated an earlier reply and context."""
    first: dict[tuple[str, str], tuple[Entry, str]] = {}
    rows = list(_rows(path, columns))
    join = joiner(row.cells["reply"] for row in rows)
    for place, cells in rows:
        cells |= {name: join(cells[name]) for name in ("reply", "context")}
        context = "\n".join(" ".join(turn.split()) for turn in cells["context"].split("\n") if turn.strip())
        first.setdefault(
            (" ".join(cells["reply"].split()), context), (Entry(cells["reply"], cells["id"], context), place)
        )
    return dict(first.values()), len(rows) - len(first)


def _rows(path: Path, columns: Columns) -> Iterable[Row]:
    """Of a dialogue, each turn that answers another is a reply. A stray tab does not make a list into dialogues."""
    tabbed = ["\t" in line.strip() for _, line in text_lines(path)] if suffix_of(path) == ".txt" else [True]
    if columns != COLUMNS or 2 * sum(tabbed) <= len(tabbed) or not (dialogues := read_whole_dialogues(path)):
        return read_table(path, columns)
    rows = []
    for turns in ([turn for turn in turns if turn.text.strip()] for turns in dialogues):
        texts = [" ".join(turn.text.split()) for turn in turns]
        for at in range(len(turns) > 1, len(turns)):
            context = "\n".join(texts[max(at - CONTEXT_TURNS, 0) : at])
            rows.append(Row(turns[at].place, {"reply": texts[at], "context": context, "id": ""}))
    if not rows:
        raise AffectError(f"{path} holds no reply")
    return rows


def fill(folder: Path, entries: Sequence[Entry], staging: Staging, places: Sequence[str]) -> None:
    """Give the encoder in `folder` an index of the entries, labelled by the newest discriminator."""
    version, labeller_folder = staging.newest("discriminator")
    encoder, labeller = StatelessModel(folder), StatelessModel(labeller_folder)
    for_encoder, for_labeller = InputEncoder(read_tokenizer(folder)), InputEncoder(read_tokenizer(labeller_folder))

    def rows(start: int) -> tuple[list[Tokens], list[Tokens], dict[int, Tokens]]:
        chunk, names = entries[start : start + CHUNK], places[start : start + CHUNK]
        texts = [entry.text for entry in chunk]
        to_encode, to_label = (
            [inputs.text_row(tokens) for tokens in inputs.checked(texts, lambda at: f"{names[at]}: the reply")]
            for inputs in (for_encoder, for_labeller)
        )
        contexts = {
            at: for_encoder.dialogue_row(for_encoder.checked_turns(entry.context.split("\n"), f"{names[at]}: context"))
            for at, entry in enumerate(chunk)
            if entry.context
        }
        return to_encode, to_label, contexts

    starts = range(0, len(entries), CHUNK)
    for start in tqdm(starts, "checking", leave=False, delay=2):  # so that a bad last line does not cost the whole run
        rows(start)
    vectors: NDArray[np.float32] = np.empty((len(entries), encoder.run(padded(rows(0)[0][:1])).shape[1]), np.float32)
    polarities: list[int] = []
    with tqdm(total=len(entries), desc="indexing", unit=" replies") as progress:
        for start in starts:
            to_encode, to_label, contexts = rows(start)
            chunk = encoder.run(padded(to_encode))
            if contexts:
                chunk[list(contexts)] += encoder.run(padded(list(contexts.values())))
            vectors[start : start + CHUNK] = chunk / np.linalg.norm(chunk, axis=1, keepdims=True)
            polarities += labeller.run(padded(to_label)).argmax(1).tolist()
            progress.update(len(chunk))
    write_bank(folder, entries, vectors, polarities, BankManifest(len(entries), version, labeller.manifest.fingerprint))

"""The replies that a `retriever` version holds beside its encoder.

index.json       `BankManifest`
index.faiss      a unit vector for each row: the reply's, or the mean of the reply's and its context's
replies.sqlite   table `replies`: row, text, id, context (a turn on each line), polarity (a `Polarity` value)
"""

import contextlib
import math
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray

from affect_server.errors import AffectError
from affect_server.rdr.polarity import Polarity
from affect_server.records import Record

VECTORS = "index.faiss"
REPLIES = "replies.sqlite"
SCHEMA = "CREATE TABLE replies (row INTEGER PRIMARY KEY, text TEXT, id TEXT, context TEXT, polarity INT)"
SELECT = "SELECT text, id, polarity FROM replies WHERE row = ?"
EXACT_UP_TO = 20_000  # rows; a full scan of so many takes about a millisecond
PROBED_SHARE = 1 / 12
# One reply may be stored under many contexts. So a search reads spare rows, and widens by that factor up to a limit.
SPARE, MAX_READ = 4, 1000


@dataclass(frozen=True)
class BankManifest(Record):
    FILE = "index.json"
    KIND = "reply index"
    FORMAT_VERSION = 1

    row_count: int
    discriminator_version: int  # the one that gave the polarities
    discriminator_fingerprint: str


class Entry(NamedTuple):
    text: str
    id: str = ""
    context: str = ""


class Candidate(NamedTuple):
    text: str
    id: str = ""
    polarity: Polarity | None = None
    similarity: float = 0.0


def build_index(vectors: NDArray[np.float32]) -> Any:
    """Exact for few rows. Many are clustered and kept in 8 bits, and a search reads only the nearest clusters."""
    count, size = vectors.shape
    index: Any
    if count <= EXACT_UP_TO:
        index = faiss.IndexFlatIP(size)
    else:
        lists = round(2 * math.sqrt(count))
        index = faiss.index_factory(size, f"IVF{lists},SQ8", faiss.METRIC_INNER_PRODUCT)
        index.by_residual = False
        index.cp.max_points_per_centroid = 64
        index.nprobe = math.ceil(lists * max(PROBED_SHARE, EXACT_UP_TO / count))
        index.train(vectors)
    index.add(vectors)
    return index


def write_bank(
    folder: Path, entries: Sequence[Entry], vectors: NDArray[np.float32], polarities: list[int], manifest: BankManifest
) -> None:
    try:
        faiss.write_index(build_index(vectors), str(folder / VECTORS))
        with contextlib.closing(sqlite3.connect(folder / REPLIES)) as store, store:
            store.execute(SCHEMA)
            rows = (
                (at, *entry, polarity) for at, (entry, polarity) in enumerate(zip(entries, polarities, strict=True))
            )
            store.executemany("INSERT INTO replies VALUES (?, ?, ?, ?, ?)", rows)
    except (RuntimeError, sqlite3.Error) as error:
        raise AffectError(f"cannot write the reply index in {folder}: {error}") from error
    manifest.save(folder)


def read_entries(folder: Path) -> list[Entry]:
    BankManifest.load(folder)
    try:
        with contextlib.closing(_open(folder)) as store:
            return [Entry(*row) for row in store.execute("SELECT text, id, context FROM replies ORDER BY row")]
    except sqlite3.Error as error:
        raise AffectError(f"cannot read {folder / REPLIES}: {error}") from error


class Bank:
    def __init__(self, folder: Path) -> None:
        manifest = BankManifest.load(folder)
        self._folder, self._labeller = folder, manifest.discriminator_fingerprint
        try:
            self._index = faiss.read_index(str(folder / VECTORS))
            self._store = _open(folder)
            [last] = self._store.execute("SELECT max(row) FROM replies").fetchone()
        except (RuntimeError, sqlite3.Error) as error:
            raise AffectError(f"cannot read the reply index in {folder}: {error}") from error
        if not self._index.ntotal == manifest.row_count == last + 1:
            raise AffectError(f"the files of the reply index in {folder} disagree on the number of rows")
        self.vector_size: int = self._index.d

    def check(self) -> None:
        """Read every page of the replies."""
        with contextlib.closing(_open(self._folder)) as store:
            if (verdict := store.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise AffectError(f"{self._folder / REPLIES} is damaged: {verdict}")

    def any_row(self) -> tuple[Entry, NDArray[np.float32]]:
        _, [[row]], [[vector]] = self._index.search_and_reconstruct(np.ones((1, self.vector_size), np.float32), 1)
        found = self._store.execute("SELECT text, id, context FROM replies WHERE row = ?", [int(row)]).fetchone()
        return Entry(*found), vector

    def search(self, vector: NDArray[np.float32], count: int, labeller: str) -> list[Candidate]:
        """Up to `count` different replies, nearest first. They have polarities if `labeller` is who gave those."""
        faiss.omp_set_num_threads(1)  # for this thread; the other cores are Triton's
        labelled = labeller == self._labeller
        found: dict[str, Candidate] = {}
        read = 0
        while len(found) < count and read < min(self._index.ntotal, MAX_READ * count):
            [similarities], [rows] = self._index.search(vector[None], wider := SPARE * max(read, count))
            for similarity, row in zip(similarities[read:].tolist(), rows[read:].tolist(), strict=True):
                if row < 0 or len(found) == count:
                    return list(found.values())
                text, id, label = self._store.execute(SELECT, [row]).fetchone()
                found.setdefault(text, Candidate(text, id, Polarity(label) if labelled else None, similarity))
            read = wider
        return list(found.values())


def _open(folder: Path) -> sqlite3.Connection:
    # Immutable, or SQLite could leave a file in the version folder, and Triton would reload the model.
    address = f"{(folder / REPLIES).resolve().as_uri()}?immutable=1&mode=ro"
    return sqlite3.connect(address, uri=True, check_same_thread=False)

"""Reads users' files: text, CSV, TSV, JSON Lines and xlsx. Any but xlsx may be gzip'ed."""

import codecs
import csv
import functools
import gzip
import io
import itertools
import json
import logging
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from affect_server.errors import AffectError

Columns = Mapping[str, Sequence[str]]  # each column and the headings it may have, best first; the first is required
Cells = tuple[str, Sequence[Any]]  # where a row is, and what it holds
HEADER_WITHIN = 20
SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".xlsx")
CONTEXT_HEADINGS = ("context", "prompt", "question", "query", "contexts", "prompts", "questions")
# Under the first, which no text has, a table of one column keeps its commas and semicolons.
DELIMITERS = "\x1f,;\t"
logger = logging.getLogger(__name__)


class Row(NamedTuple):
    place: str  # for messages
    cells: dict[str, str]  # every column, blank where the file has none; a JSON list has an item on each line


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    """The text, with every kind of line ending as a line feed."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise AffectError(f"{path}, line {line} is not UTF-8 text; save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise AffectError(f"cannot read {path}: {error}") from error
    if "\0" in text:
        raise AffectError(f"{path} is not UTF-8 text, since it has NUL bytes; save the file as UTF-8")
    return _with_line_feeds(text)


def json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's place and value."""
    for place, line in text_lines(path):
        try:
            yield place, json.loads(_trimmed(line))
        except (ValueError, RecursionError) as error:
            raise AffectError(f"{place} is not JSON: {getattr(error, 'msg', error)}") from error


def read_table(path: Path, columns: Columns) -> Iterator[Row]:
    """The rows that are not blank. A text file has the required column alone. Raises `AffectError` with the place."""
    required, count = next(iter(columns)), 0
    rows: Iterable[tuple[str, Mapping[str, Any]]]
    match suffix_of(path):
        case ".txt":
            rows = ((place, {required: line}) for place, line in text_lines(path))
        case ".csv" | ".tsv":
            rows = _delimited(path, columns)
        case ".jsonl":
            rows = _records(path, columns)
        case ".xlsx":
            rows = _workbook(path, columns)
        case _:
            raise AffectError(f"{path}: the file's name must end in {', '.join(SUFFIXES)}")
    for place, values in rows:
        cells = {name: _text(place, values.get(name), listed=name != required) for name in columns}
        if not cells[required]:
            raise AffectError(f"{place} has no {columns[required][0]}")
        count += 1
        yield Row(place, cells)
    if not count:
        raise AffectError(f"{path} has no rows")


def text_lines(path: Path) -> Iterator[tuple[str, str]]:
    return ((f"{path}, line {at}", line) for at, line in enumerate(read_text(path).split("\n"), 1) if _trimmed(line))


def _text(place: str, value: Any, listed: bool) -> str:
    match value:
        case None:
            return ""
        case list() if listed:
            return "\n".join(" ".join(_text(place, item, False).split()) for item in value)
        case dict() | list() | bool():
            raise AffectError(f"{place} has a {type(value).__name__} where text belongs")
        case float() if value.is_integer():
            return str(int(value))
    text = str(value)
    if text.encode(errors="replace").decode() != text:
        raise AffectError(f"{place} has half of a UTF-16 surrogate pair")
    return _trimmed(unicodedata.normalize("NFC", text))


def _trimmed(text: str) -> str:
    return text.strip().strip("\ufeff\u200b").strip()  # joined files and pasted text bring invisible marks


def _records(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """A key, once it has stood for a column, does so in every later line."""
    known = dict(columns)
    for place, value in json_lines(path):
        record = value if isinstance(value, dict) else {next(iter(known.values()))[0]: value}
        keys = list(record)
        found = {name: keys[at] for name, at in _find(keys, known).items()}
        known |= {name: [key] for name, key in found.items()}
        yield place, {name: record[key] for name, key in found.items()}


def _find(headings: Sequence[Any], columns: Columns) -> dict[str, int]:
    """Where each column is, of those that are there."""
    folded = [_fold(heading) for heading in headings]
    places = {name: [folded.index(h) for h in map(_fold, known) if h in folded] for name, known in columns.items()}
    return {name: found[0] for name, found in places.items() if found}


def _fold(heading: Any) -> str:
    return re.sub(r"[\s_-]", "", str(heading).casefold())


def _header(rows: Sequence[Cells], columns: Columns) -> tuple[tuple[int, int], int] | None:
    """The header's numbers of known columns and of cells, and which row it is.

    That is the first row to name the required column, unless it was a title: a later row names more columns, or the
    very next one has a better name for it.
    """
    required, best = next(iter(columns)), None
    known = [_fold(heading) for heading in columns[required]]
    for at, (_, cells) in enumerate(rows):
        if required in (found := _find(cells, columns)):
            rank = known.index(_fold(cells[found[required]]))
            if best is None or len(found) > best[0] or (at == best[2] + 1 and len(found) == best[0] and rank < best[3]):
                best = len(found), len(cells), at, rank
    return (best[:2], best[2]) if best else None


def _under_header(
    rows: Iterator[Cells], columns: Columns, delimited: bool
) -> Iterator[tuple[str, dict[str, Any]]] | None:
    first = list(itertools.islice(rows, HEADER_WITHIN))
    if not (header := _header(first, columns)):
        return None
    (start, headings), *rest = first[header[1] :]
    if header[1]:
        logger.warning("%s is the header; what is above it is left out", start)
    found = _find(headings, columns)
    width = max(at + 1 for at, heading in enumerate(headings) if _filled([heading]))

    def named(place: str, cells: Sequence[Any]) -> tuple[str, dict[str, Any]]:
        if delimited and _filled(cells[width:]):
            raise AffectError(f"{place} has more cells than the header's {width}; quote text that holds a separator")
        values = {name: cells[at] for name, at in found.items() if at < len(cells)}
        if not delimited and (errors := [value for value in values.values() if value in ERROR_CODES]):
            raise AffectError(f"{place} has the formula error {errors[0]}")
        return place, values

    return itertools.starmap(named, itertools.chain(rest, rows))


def _filled(cells: Sequence[Any]) -> bool:
    return any(cell is not None and _trimmed(str(cell)) for cell in cells)


def _no_header(path: Path, columns: Columns) -> AffectError:
    headings = " or ".join(next(iter(columns.values())))
    return AffectError(f"{path} has no header: none of its first {HEADER_WITHIN} lines has a column named {headings}")


def delimited_rows(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Cells]:
    """The rows of the file's `text` that are not blank. Unless `strict`, a fault only ends them."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and not _quotes_cells(text) else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise AffectError(
                f"{path}, line {line} has a stray quotation mark or an overlong cell ({error})"
            ) from error


def _delimited(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    rows = functools.partial(delimited_rows, path, read_text(path))
    fits = {each: _header(list(itertools.islice(rows(each, False), HEADER_WITHIN)), columns) for each in DELIMITERS}
    delimiter = max(fits, key=lambda each: fit[0] if (fit := fits[each]) else ())
    if not fits[delimiter] or not (table := _under_header(rows(delimiter, True), columns, delimited=True)):
        raise _no_header(path, columns)
    return table


def _quotes_cells(text: str) -> bool:
    """Whether tab-separated text uses quotation marks as a spreadsheet does. Most other programs leave them as text."""
    try:
        cells = itertools.chain.from_iterable(csv.reader(io.StringIO(text), delimiter="\t", strict=True))
        return not any("\t" in cell and "\n" in cell for cell in cells)  # such a cell has swallowed rows
    except csv.Error:
        return False


def _unescaped(cell: Any) -> Any:
    return _with_line_feeds(unescape(cell)) if isinstance(cell, str) else cell


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _workbook(path: Path, columns: Columns) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows of every visible sheet that has a header."""
    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
        headed = False
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # some programs understate a sheet's size
            numbered = enumerate(([*map(_unescaped, row)] for row in sheet.iter_rows(values_only=True)), 1)
            rows = ((f"{path}, sheet {sheet.title}, line {at}", cells) for at, cells in numbered if _filled(cells))
            if table := _under_header(rows, columns, delimited=False):
                headed = True
                yield from table
            else:
                logger.warning("%s: sheet %s has no header and is left out", path, sheet.title)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        raise AffectError(f"cannot read {path} as a workbook: {error}") from error
    if not headed:
        raise _no_header(path, columns)

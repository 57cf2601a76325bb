"""Single files: checksums, locks, atomic writes, and JSON and TSV in which users' text stays text."""

import gzip
import hashlib
import itertools
import json
import logging
import re
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock
from isal import igzip

from bidsmvpa.errors import BidsMvpaError, DataError, WriteError
from bidsmvpa.records import MISSING

_FORMULA = re.compile(r"'*[=+\-@](?![\d.]+(?:[eE][-+]?\d+)?$)|'*[=@]")
_CHUNK_ROWS = 50_000  # Text takes many times the memory of the numbers.
_GZIP_TAIL_BYTES = 2**15
log = logging.getLogger("bidsmvpa")


def compute_checksum(path: Path) -> str:
    """Hash an input. Of gzip, skip the header's timestamp, and if it is large read only the tail, with its CRC."""
    if path.suffix.lower() in (".gz", ".mgz"):
        if (size := path.stat().st_size) > 2 * _GZIP_TAIL_BYTES:
            return hash_file(path, offset=size - _GZIP_TAIL_BYTES)
        with suppress(gzip.BadGzipFile, EOFError, zlib.error), gzip.open(path) as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    return hash_file(path)


def hash_file(path: Path, offset: int = 0) -> str:
    """Return the SHA-256 of the bytes of ``path`` from ``offset``."""
    with path.open("rb") as stream:
        stream.seek(offset)
        return hashlib.file_digest(stream, "sha256").hexdigest()


def make_corruption_error(path: Path, reason: object) -> DataError:
    """Return the error for a stored file that cannot be used."""
    return DataError(f"{path} is corrupt or was edited ({reason}). Restore it, or rerun its analysis with --overwrite.")


def serialize_json(content: Mapping[str, Any]) -> bytes:
    """Return indented UTF-8 JSON. ``content`` may hold NumPy values."""
    return (json.dumps(content, indent=2, ensure_ascii=False, default=lambda value: value.tolist()) + "\n").encode()


@contextmanager
def lock_output(root: Path, lock_name: str) -> Iterator[None]:
    """Hold an inter-process lock in the output directory ``root``, and translate ``OSError`` to ``WriteError``."""
    try:
        with FileLock(root / ".locks" / lock_name):
            yield
    except BidsMvpaError:
        raise
    except OSError as error:
        raise WriteError(
            f"Could not write {error.filename or root}: {error.strerror or error}. No partial result was kept. "
            "Free disk space or fix the permissions, and run the same command again."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write a temporary file beside ``path``, then rename it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def insert_tag(path: Path, tag: str) -> Path:
    """Return ``NAME.tag.EXTENSIONS`` for ``NAME.EXTENSIONS``."""
    stem, dot, extension = path.name.partition(".")
    return path.with_name(f"{stem}.{tag}{dot}{extension}")


def remove_or_back_up(path: Path, known_checksums: Collection[str | None]) -> None:
    """Delete ``path`` if its checksum is among ``known_checksums``. Otherwise rename it to an unused name."""
    if path.is_file() and hash_file(path) not in known_checksums:
        candidates = (insert_tag(path, f"backup{number}") for number in itertools.count(1))
        backup = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
        log.warning("%s was edited or has no recorded checksum, so it was renamed to %s.", path, backup.name)
    path.unlink(missing_ok=True)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescape_formula(cell: object) -> object:
    return cell[1:] if isinstance(cell, str) and cell.startswith("'") and _FORMULA.match(cell) else cell


def escape_header(names: Iterable[str]) -> dict[str, str]:
    """Map each column name to its cell in the header."""
    return {name: str(_escape_formula(name)) for name in names}


def _map_text(column: pd.Series, convert: Callable[[object], object]) -> pd.Series:
    codes, values = pd.factorize(column)
    return pd.Series(np.array([*map(convert, values), np.nan], "O")[codes], column.index)


def serialize_table(table: pd.DataFrame, should_compress: bool = False) -> bytes:
    """Return ``table`` as TSV, optionally with gzip. A cell such as ``=1+1`` gets a leading apostrophe."""
    starts = range(0, max(len(table), 1), _CHUNK_ROWS)
    chunks = (_format_rows(table.iloc[start : start + _CHUNK_ROWS].copy(), not start).encode() for start in starts)
    if not should_compress:
        return b"".join(chunks)
    with igzip.IGzipFile(fileobj=(buffer := BytesIO()), mode="wb", compresslevel=1, mtime=0) as stream:
        stream.writelines(chunks)
    return buffer.getvalue()


def _format_rows(table: pd.DataFrame, header: bool) -> str:
    for name, column in table.items():
        if pd.api.types.is_bool_dtype(column):
            table[name] = np.where(column, "true", "false")
        elif not pd.api.types.is_numeric_dtype(column):
            table[name] = _map_text(column, _escape_formula)
    table = table.rename(columns=escape_header(table))
    return table.to_csv(sep="\t", index=False, header=header, na_rep=MISSING, float_format="%.10g", lineterminator="\n")


def list_text_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that ``read_tsv`` must not parse as numbers."""
    numeric = [name for name, column in table.items() if column.dtype.kind in "iub" and column.notna().any()]
    return [name for name in table if name not in numeric and table[name].dtype.kind != "f"]


def read_tsv(path: Path, text_columns: Iterable[str]) -> pd.DataFrame:
    """Invert ``serialize_table``. The header of each of ``text_columns`` may be escaped or not."""
    headers = escape_header(text_columns)
    dtypes = dict.fromkeys([*headers, *headers.values()], object)
    try:
        table = pd.read_csv(path, sep="\t", keep_default_na=False, na_values=[MISSING], dtype=dtypes)
    except (OSError, ValueError, EOFError) as error:
        raise make_corruption_error(path, error) from None
    table = table.rename(columns=_unescape_formula)
    return table.assign(**{name: _map_text(table[name], _unescape_formula) for name in table if name in headers})

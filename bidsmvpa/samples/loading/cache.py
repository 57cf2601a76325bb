"""The ``--work-dir`` cache: each run's samples, keyed by a hash of everything that they depend on."""

import hashlib
import logging
import zipfile
from functools import cache
from io import BytesIO
from pathlib import Path

import numpy as np

from bidsmvpa.io.derivatives.files import write_atomically
from bidsmvpa.io.images import extraction
from bidsmvpa.io.images.extraction import Extraction, ExtractionRequest, extract_run
from bidsmvpa.io.images.series import Series, wrap_read_errors
from bidsmvpa.records import Array, Operator

_FINGERPRINT_BYTES = 2**16


@cache
def _read_source_code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(extraction.__file__).parent.glob("*.py")))


def _identify_file(path: Path) -> bytes:
    """Return a file's metadata, head and tail. ``ctime`` cannot be reset, and a gzip tail holds a content checksum."""
    with wrap_read_errors(path), path.open("rb") as stream:
        stat = path.stat()
        head = stream.read(_FINGERPRINT_BYTES)
        stream.seek(max(stat.st_size - _FINGERPRINT_BYTES, 0))
        return repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)).encode() + head + stream.read()


def extract_cached(
    directory: Path, series: Series, operator: Operator, features: Array, request: ExtractionRequest, smooth: float
) -> Extraction:
    """Return the result of ``extract_run`` from the cache in ``directory``; on a miss, compute and store it."""

    def compute_cache_path() -> Path:
        digest = hashlib.sha256(_read_source_code() + b"".join(map(_identify_file, series.paths)))
        for array in (np.array(smooth, float), operator.weights, operator.basis, features, *request):
            digest.update(repr(array.shape).encode() + array.tobytes())
        return directory / "bidsmvpa" / f"{digest.hexdigest()}.npz"

    path = compute_cache_path()
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            return Extraction(**arrays)
    except OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile:
        extracted = extract_run(series, operator, features, request, smooth)
    try:
        if compute_cache_path() == path:  # Otherwise the image changed while it was read.
            buffer = BytesIO()
            np.savez(buffer, **extracted._asdict())
            write_atomically(path, buffer.getvalue())
    except OSError as error:
        logging.getLogger("bidsmvpa").warning("Could not write the cache in %s: %s.", directory, error.strerror)
    return extracted

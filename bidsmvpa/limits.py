"""Sizes far above those of real studies, above which input is rejected immediately."""

from bidsmvpa.errors import DataError

MAX_SAMPLES = 1_000_000
MAX_FEATURES = 20_000_000
MAX_CLASSES = 2_000
MAX_PERMUTATIONS = 1_000_000
MAX_FOLDS = 20_000
MAX_LAGGED_FEATURES = 5_000
MAX_TIMES = 5_000
MAX_TIME_PAIRS = 1_000_000
MAX_CANDIDATES = 1_000
OPTION_VALUES = 100_000
MAX_VOXELS = 512**3
MAX_VOLUMES = 50_000
MAX_EVENTS = 20_000
MAX_TABLE_BYTES = 200_000_000


def check(count: int, limit: int, unit: str, source: object) -> None:
    """Raise ``DataError`` if ``source`` has a ``count`` of ``unit`` above ``limit``."""
    if count > limit:
        remedy = "Check that this is the input you meant, or analyse it in parts."
        raise DataError(f"{source} has {count:,} {unit}; the limit is {limit:,}. {remedy}")

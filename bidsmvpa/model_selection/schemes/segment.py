"""The scheme ``segment:K``."""

from dataclasses import dataclass

import numpy as np

from bidsmvpa.errors import UsageError
from bidsmvpa.model_selection.schemes.scheme import Scheme, split_by_group
from bidsmvpa.records import TEST, UNUSED, Array, Layout, factorize_columns

SEGMENT_GAP = 16.0  # In seconds.


@dataclass(frozen=True)
class Segments(Scheme):
    """Hold out one of ``k`` contiguous segments of whole blocks. Training excludes a gap on either side."""

    k: int = 5
    arguments = r":(\d+)"
    unit = ""
    shuffles = False

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        rank = _rank_blocks(layout)
        if not 2 <= self.k <= rank.max() + 1:
            raise UsageError(f"--cv segment:{self.k} needs a K from 2 to the number of blocks, {rank.max() + 1}.")
        return add_gaps(split_by_group(rank * self.k // (rank.max() + 1), "segment", ""), layout)


def _rank_blocks(layout: Layout) -> Array:
    """Return the rank in time of each sample's block."""
    return factorize_columns(layout.block[layout.order])[np.argsort(layout.order)]


def add_gaps(folds: Array, layout: Layout) -> Array:
    """Return ``folds`` without the training samples within ``SEGMENT_GAP`` (or one block) of the test segment."""
    folds = folds.copy()
    start = layout.onset if layout.has_onsets else _rank_blocks(layout)
    stop = start + layout.duration if layout.has_onsets else start
    gap = SEGMENT_GAP if layout.has_onsets else 2
    for fold in folds:
        for chunk in np.unique(layout.chunk[fold == TEST]):
            is_test = (layout.chunk == chunk) & (fold == TEST)
            is_near = (start < stop[is_test].max() + gap) & (stop > start[is_test].min() - gap)
            fold[(layout.chunk == chunk) & is_near & ~is_test] = UNUSED
    return folds


SCHEME = Segments

"""The scheme ``holdout:FxN``."""

from dataclasses import dataclass

import numpy as np

from bidsmvpa.errors import UsageError
from bidsmvpa.limits import MAX_FOLDS
from bidsmvpa.model_selection.schemes.scheme import Scheme, shuffle_by_class, to_folds
from bidsmvpa.records import Array, Layout


@dataclass(frozen=True)
class Holdout(Scheme):
    """Hold out a stratified ``fraction`` of the samples, drawn ``repeats`` times."""

    fraction: float = 0.2
    repeats: int = 1
    arguments = r":(\d*\.?\d+)(?:x(\d+))?"
    unit = ""

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        if not 0 < self.fraction < 1 or not 1 <= self.repeats <= MAX_FOLDS:
            raise UsageError(f"--cv holdout:FxN needs a fraction F between 0 and 1, and N from 1 to {MAX_FOLDS}.")
        rng = np.random.default_rng(self.seed)
        counts = np.bincount(codes)
        test_counts = np.clip(np.round(counts * self.fraction), 1, np.maximum(counts - 1, 1))
        ranks = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_test = np.empty((self.repeats, len(codes)), bool)
        for row in is_test:
            row[shuffle_by_class(codes, rng)] = ranks < np.repeat(test_counts, counts)
        return to_folds(is_test)


SCHEME = Holdout

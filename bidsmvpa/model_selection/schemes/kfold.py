"""The scheme ``kfold:K``."""

from dataclasses import dataclass

import numpy as np

from bidsmvpa.errors import UsageError
from bidsmvpa.model_selection.schemes.scheme import Scheme, assign_stratified, split_by_group
from bidsmvpa.records import Array, Layout


@dataclass(frozen=True)
class KFold(Scheme):
    """Hold out a ``k``-th of the samples, stratified and shuffled."""

    k: int = 5
    arguments = r":(\d+)"
    unit = ""

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        if not 2 <= self.k <= len(codes):
            raise UsageError(f"--cv kfold:{self.k} needs a K from 2 to the number of samples, {len(codes)}.")
        groups = assign_stratified(2 * codes + layout.side, self.k, np.random.default_rng(self.seed))
        return split_by_group(groups, "fold", "")


SCHEME = KFold

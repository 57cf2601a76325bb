"""The scheme ``split-half``."""

from bidsmvpa.model_selection.schemes.scheme import Scheme, group_across_classes, split_runs
from bidsmvpa.records import Array, Layout


class SplitHalf(Scheme):
    """Hold out half of the runs."""

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        units = group_across_classes(layout.chunk, codes)
        return split_runs(units, (units.max() + 1) // 2, self.seed)


SCHEME = SplitHalf

"""The scheme ``block``."""

from bidsmvpa.model_selection.schemes.scheme import Scheme, group_across_classes, split_by_group
from bidsmvpa.records import Array, Layout


class LeaveBlockOut(Scheme):
    """Hold out one block of each class, so that the training classes stay balanced."""

    unit = "block"

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        return split_by_group(group_across_classes(layout.block, codes), "block", "Use --cv segment:5.")


SCHEME = LeaveBlockOut

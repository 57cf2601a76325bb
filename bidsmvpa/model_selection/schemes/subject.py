"""The scheme ``subject``."""

from bidsmvpa.model_selection.schemes.scheme import Scheme, group_across_classes, split_by_group
from bidsmvpa.records import Array, Layout


class LeaveSubjectOut(Scheme):
    """Hold out one participant or family, or one of each class if each participant has a single class."""

    unit = "subject"

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        units = group_across_classes(layout.family, codes, layout.subject)
        return split_by_group(units, "participant or family", "Select more, or use --cv run.")


SCHEME = LeaveSubjectOut

"""The scheme ``session``."""

from bidsmvpa.model_selection.schemes.scheme import SINGLE_RUN_HINT, Scheme, group_across_classes, split_by_group
from bidsmvpa.records import Array, Layout


class LeaveSessionOut(Scheme):
    """Hold out one session, or one of each class if each session has a single class."""

    unit = "session"

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        hint = "Use --cv run." if layout.chunk.any() else SINGLE_RUN_HINT
        return split_by_group(group_across_classes(layout.session, codes), "session", hint)


SCHEME = LeaveSessionOut

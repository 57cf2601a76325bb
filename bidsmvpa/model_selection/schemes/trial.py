"""The scheme ``trial``."""

import numpy as np

from bidsmvpa.model_selection.schemes.scheme import Scheme, split_by_group
from bidsmvpa.records import Array, Layout


class LeaveTrialOut(Scheme):
    """Hold out one sample."""

    unit = ""

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        return split_by_group(np.arange(len(codes)), "sample", "Select more trials.")


SCHEME = LeaveTrialOut

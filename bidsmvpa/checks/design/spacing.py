"""How close in time are training and test samples?"""

import numpy as np

from bidsmvpa.checks.rules import describe_safer_folds
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import UNUSED, Array, Finding, Layout, has_split_groups

_MIN_GAP = 10.0  # In seconds.


def check(evaluation: Evaluation) -> list[Finding]:
    """Fail folds that split a block, and warn if a training and a test sample are within ``_MIN_GAP``."""
    folds = evaluation.plan.folds
    layout = evaluation.plan.layout
    if not evaluation.plan.mixes_runs:
        return [Finding("spacing", "pass", "Training and test samples always come from different runs.")]
    gap = min(_find_min_gap(fold, layout) for fold in folds) if layout.has_onsets else np.nan
    remedy = describe_safer_folds(evaluation)
    if split_count := has_split_groups(folds, layout.block).sum():
        summary = f"{split_count} of {len(folds)} folds train on part of a block and test on the rest."
        status = "fail"
        message = f"{summary} Neighbouring samples share their noise, so even pure noise would decode. {remedy}"
    elif not layout.has_onsets:
        status, message = "not_run", "The folds mix runs, and without onsets the gaps cannot be measured."
    elif gap < _MIN_GAP:
        summary = f"A training and a test sample come within {max(gap, 0):.1f} s of each other."
        status = "warn"
        message = f"{summary} The BOLD response lasts longer than that, so they are not independent. {remedy}"
    else:
        status, message = "pass", f"Training and test samples are always at least {gap:.1f} s apart."
    return [Finding("spacing", status, message, estimate=gap, margin=_MIN_GAP)]


def _find_min_gap(fold: Array, layout: Layout) -> float:
    rows = layout.order[fold[layout.order] != UNUSED]
    is_boundary = (np.diff(fold[rows]) != 0) & (np.diff(layout.chunk[rows]) == 0)
    gaps = np.diff(layout.onset[rows]) - layout.duration[rows[:-1]]
    return float(gaps[is_boundary].min(initial=np.inf))

"""Draw the folds of a cross-validation scheme."""

from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.figure import Figure

from bidsmvpa.analysis.tables import tabulate_folds, tabulate_inner_folds, tabulate_samples
from bidsmvpa.api.arrays import make_method, make_samples
from bidsmvpa.model_selection import make_plan
from bidsmvpa.report.canvas import apply_style
from bidsmvpa.report.sections.training import draw_partitions


def plot_partitions(
    cv: Any,
    y: Any,
    runs: Any,
    *,
    blocks: Any = None,
    sessions: Any = None,
    onsets: Any = None,
    nested: bool = False,
    seed: int = 0,
) -> Figure:
    """Draw the folds that ``decode`` would run: a row for each split, and the samples along time.

    Parameters
    ----------
    cv, y, runs, blocks, sessions, onsets, seed
        As for `decode`.
    nested : bool
        Whether to show the validation parts that tuning would use.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import bidsmvpa
    >>> figure = bidsmvpa.plot_partitions("run", [0, 1] * 6, [0] * 4 + [1] * 4 + [2] * 4)
    """
    samples = make_samples(np.zeros((len(y), 0)), y, runs, blocks=blocks, sessions=sessions, onsets=onsets)
    plan = make_plan(samples, make_method(None, None, cv, normalize="none", permutations=0, seed=seed))
    inner = tabulate_inner_folds([plan.get_inner_folds(fold).folds for fold in plan.folds]) if nested else None
    figure = pyplot.figure()
    with apply_style():
        draw_partitions(figure, tabulate_samples(samples.table, plan.layout.block), tabulate_folds(plan.folds), inner)
    return figure

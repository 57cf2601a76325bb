"""Every figure, by name. Each is drawn by one function, for the report, for its file and for ``results.plot``."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from matplotlib.figure import Figure

from bidsmvpa.io.results import Results
from bidsmvpa.report.brains import can_draw_maps
from bidsmvpa.report.canvas import add_legend, apply_style, limit_score_axes
from bidsmvpa.report.sections import (
    alternatives,
    angles,
    classes,
    evidence,
    maps,
    masks,
    participants,
    responses,
    statistics,
    training,
)
from bidsmvpa.report.statistics import list_default_statistics


class FigureSpec(NamedTuple):
    """A figure's drawing function, and the results that have the figure."""

    draw: Callable[[Figure, Results], None]
    source: str  # The key of the table or the map that it shows.
    is_applicable: Callable[[Results], object] = lambda results: True
    compute_digest: Callable[[Results], str] | None = None  # Of what is drawn, if analyses can share a slow figure.

    def render(self, figure: Figure, results: Results) -> Figure:
        """Draw on ``figure``, with a legend for the labelled artists unless ``draw`` adds one."""
        with apply_style():
            self.draw(figure, results)
            for axes in figure.axes:
                limit_score_axes(axes, results)
            if not figure.legends:
                add_legend(figure, figure.axes)
        return figure


_FIGURES = {
    "subjects": FigureSpec(
        participants.plot_subjects, "subjects", lambda results: results.tables["subjects"]["score"].count()
    ),
    "covariates": FigureSpec(participants.plot_covariates, "covariatevalues"),
    "null": FigureSpec(evidence.plot_null, "null", lambda results: len(results.tables["null"])),
    "randomruns": FigureSpec(evidence.plot_random_runs, "randomruns"),
    "scores": FigureSpec(evidence.plot_scores, "scores", lambda results: len(results.scores)),
    "alternatives": FigureSpec(alternatives.plot_retained, "nuisance", alternatives.select_retained),
    "timecourse": FigureSpec(responses.plot_timecourse, "timecourse"),
    "generalization": FigureSpec(responses.plot_generalization, "generalization"),
    "errors": FigureSpec(
        angles.plot_errors, "timecourse", lambda results: "mean_error" in results.tables["timecourse"]
    ),
    "reconstruction": FigureSpec(angles.plot_reconstruction, "reconstruction"),
    "reconstructionimage": FigureSpec(
        angles.plot_reconstruction_image, "reconstruction", lambda results: results.has("timecourse")
    ),
    "robustness": FigureSpec(evidence.plot_robustness, "robustness"),
    "power": FigureSpec(participants.plot_power, "power", lambda results: results.tables["power"]["power"].count()),
    "folds": FigureSpec(training.plot_folds, "folds"),
    "confusion": FigureSpec(classes.plot_confusion, "confusion"),
    "predictions": FigureSpec(classes.plot_predictions, "predictions", lambda results: not results.metadata.classes),
    "pairwise": FigureSpec(classes.plot_pairwise, "pairwise"),
    "curve": FigureSpec(responses.plot_learning_curve, "curve", lambda results: len(results.tables["curve"])),
    "rdm": FigureSpec(classes.plot_distances, "rdm"),
    "scaling": FigureSpec(classes.plot_scaling, "rdm", classes.can_plot_scaling),
    "fits": FigureSpec(classes.plot_fits, "fits"),
    "kernels": FigureSpec(responses.plot_kernels, "kernels"),
    "timing": FigureSpec(responses.plot_timing, "timing"),
    "regions": FigureSpec(masks.plot_regions, "regions", masks.can_plot_regions, masks.compute_regions_digest),
    "parcels": FigureSpec(maps.plot_parcels, "scores", maps.can_plot_parcels),
    "patterns": FigureSpec(maps.plot_patterns, "patterns", can_draw_maps),
}


def list_figures(results: Results) -> dict[str, FigureSpec]:
    """Return the figures that ``results`` have, by name."""
    specs = dict(_FIGURES)
    for name in maps.UNTESTED_MAPS:
        plot_map = partial(maps.plot_untested_map, name=name)
        specs[maps.get_figure_name(name)] = FigureSpec(plot_map, f"stat-{name}_statmap", can_draw_maps)
    for name, summary in results.metadata.maps.items():
        plot_map = partial(maps.plot_searchlight, name=name)
        specs[maps.get_figure_name(name)] = FigureSpec(plot_map, summary["key"], can_draw_maps)
    for stored in list_default_statistics(results):
        if not stored.is_matrix:
            specs[stored.key] = FigureSpec(partial(statistics.plot_statistic, stored=stored), stored.key)
    return {name: spec for name, spec in specs.items() if results.has(spec.source) and spec.is_applicable(results)}

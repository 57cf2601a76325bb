"""The self-contained HTML report, and the files of its figures."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup
from matplotlib.figure import Figure

from bidsmvpa.analysis import verdict
from bidsmvpa.group.effects import list_answers, list_level_answers
from bidsmvpa.io.derivatives.output import Output
from bidsmvpa.io.results import Results
from bidsmvpa.options import DEFAULTS
from bidsmvpa.report.canvas import render_svg, to_inline_svg
from bidsmvpa.report.figures import FigureSpec, list_figures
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
from bidsmvpa.report.selection import select_top_targets
from bidsmvpa.report.templating import render_template
from bidsmvpa.report.text.methods import PaperText, format_references

_MAX_CARDS = 6
_TOPICS = (participants, responses, angles, evidence, alternatives, training, classes, statistics, masks)


@dataclass(frozen=True)
class _Drawing:
    """A figure to render. Those with one ``digest`` are equal."""

    name: str
    digest: str
    spec: FigureSpec = field(compare=False)
    results: Results = field(compare=False)

    def render(self) -> str:
        return render_svg(self.spec.render(Figure(), self.results), self.name)


_render_cached = lru_cache(1)(_Drawing.render)  # The analyses of a study usually have the same regions.


def _render_figure(name: str, spec: FigureSpec, results: Results) -> str:
    drawing = _Drawing(name, spec.compute_digest(results) if spec.compute_digest else "", spec, results)
    return _render_cached(drawing) if drawing.digest else drawing.render()


def render_report(output: Output, results: Results, pooled: Sequence[Results] = ()) -> tuple[str, dict[str, str]]:
    """Return the page, and each figure's SVG by name. ``pooled`` are the subjects' results behind a group's."""
    sections = [section for topic in _TOPICS for section in topic.build_sections(results)]
    sections += responses.build_timing_sections(results)
    map_sections = list(maps.build_sections(results))
    specs = list_figures(results)
    names = [name for section in sections + map_sections for name in section.figures if name in specs]
    svgs = {name: _render_figure(name, specs[name], results) for name in names}

    def get_url(path: Path) -> str:
        return quote(path.relative_to(output.root).as_posix())

    analyses = [*pooled, results]
    text = PaperText(analyses, "html")
    losses = results.metadata.lost_features
    page = render_template(
        "page.html",
        results=results,
        metadata=results.metadata,
        settings={**DEFAULTS, **analyses[0].settings},
        verdict=verdict,
        lost_features=[(name, reason, count) for name in losses for reason, count in losses[name].items() if count],
        cards=select_top_targets(results, _MAX_CARDS).to_dict("records"),
        answers=list_answers(results) + list_level_answers(results),
        sections=sections,
        score_sections=list(evidence.build_score_sections(results)),
        map_sections=map_sections,
        figures={
            name: (Markup(to_inline_svg(svg)), get_url(output.get_figure_path(name)), specs[name].source)
            for name, svg in svgs.items()
        },
        files={key: get_url(paths[0]) for key, paths in results.files.items()},
        paper_text=text,
        references=format_references(text.cited_keys),
    )
    return page, svgs

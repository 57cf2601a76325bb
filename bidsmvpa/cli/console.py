"""The command's progress bars, log lines and closing table of scores."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pandas as pd
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from bidsmvpa.analysis.verdict import describe_min_p, format_p, get_worst_status
from bidsmvpa.errors import DataError, format_list
from bidsmvpa.group.effects import list_answers, list_level_answers
from bidsmvpa.io.results import Results
from bidsmvpa.report.templating import format_cell
from bidsmvpa.runtime.executor import ProgressCallback
from bidsmvpa.workflows.job import Summary
from bidsmvpa.workflows.reporting import read_study

_COLUMNS = ["region", "score", "ci_low", "ci_high", "chance", "p_fwe", "evidence", "validity"]
_HEADERS = {"prefix": "", "ci_low": "95% interval", "p_fwe": "p (FWE)", "p_study": "p (study)"}
_FURTHER_TESTS = {
    "relations": "the evidence's correlation with {column} is {estimate:z.2f}",
    "fits": "the rho of {model} is {rho:z.3f}",
}
_MAX_ROWS = 10
_MAX_DETAILED_ROWS = 30
_MAX_NULL_EXCESS = 0.1  # Of the null's mean over chance, above which a note explains the p-value.


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def show_progress() -> Iterator[ProgressCallback | None]:
    """Print log records to stderr, and yield a callback that draws progress bars if that is a terminal."""
    log = logging.getLogger("bidsmvpa")
    handler = _LineHandler()
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True)
    tasks: dict[str, TaskID] = {}

    def update_bar(label: str, done_count: int, total: int) -> None:
        if label not in tasks:
            tasks[label] = progress.add_task(label, total=total)
        progress.update(tasks[label], completed=done_count)
        if done_count == total:
            progress.remove_task(tasks.pop(label))

    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with progress if sys.stderr.isatty() else nullcontext():
            yield update_bar if sys.stderr.isatty() else None
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def print_summary(summary: Summary) -> None:
    """Print the scores, or for many participants a row for each region, then the notes and the reports' paths."""
    if not (saved := list(summary.saved.values())):
        return
    tables = [results.scores.assign(chance=results.metadata.chance) for results in saved]
    for index, (prefix, results) in enumerate(summary.saved.items()):
        design = [{"region": "(design only)", "validity": get_worst_status(results.checks["status"])}]
        table = tables[index] if len(tables[index]) else pd.DataFrame(design).reindex(columns=tables[index].columns)
        tables[index] = table.assign(prefix=prefix, analysis=results.name)
    scores, subjects = pd.concat(tables, ignore_index=True), {results.subject or "" for results in saved}
    is_control = (scores["role"] == "control") & (scores["region"] != "control")
    scores["region"] = scores["region"].mask(is_control, scores["region"] + " (control)")
    root, study = saved[0].report.parent, None
    is_study = (root / "study.tsv").exists()
    with suppress(DataError):  # It has been logged.
        study = read_study(root) if len(subjects) == 1 and is_study else None
    notes = [note for prefix, results in summary.saved.items() for note in _describe_further_tests(prefix, results)]
    if len(subjects) > 1 and len(scores) > _MAX_DETAILED_ROWS:
        lines, notes = _format_table(_summarise_subjects(scores), "analysis"), []
    elif study and (rows := study.rows[study.rows["subject"].isin(subjects)])["score"].count():
        rows = rows[["analysis", *_COLUMNS[:-2], "p_study", *_COLUMNS[-2:]]]
        lines = _format_table(rows.rename(columns={"evidence": "evidence (study)"}), "analysis")
    else:
        lines = _format_table(scores[["prefix", *_COLUMNS]], "prefix")
    is_mixed = scores["prefix"].map({key: one.metadata.mixes_runs for key, one in summary.saved.items()})
    null_means = scores.reindex(columns=["null_mean"])["null_mean"].astype(float)
    if (is_inflated := is_mixed & (scores["chance"] > 0) & (null_means > scores["chance"] + _MAX_NULL_EXCESS)).any():
        notes.append(
            f"{format_list(scores['prefix'][is_inflated].unique())}: permuted labels score up to "
            f"{null_means[is_inflated].max():.2f}, and p compares the score with those, not with chance."
        )
    paths = [f"Report: {path}" for path in summary.reports]
    if len(paths) > _MAX_ROWS:
        paths = [f"{paths[0]}, and {len(paths) - 1:,} more beside it"]
    paths += [f"Study, with the evidence corrected over all analyses: {root / 'index.html'}"] if is_study else []
    print("", *lines, *notes, "", *paths, sep="\n", flush=True)


def _summarise_subjects(scores: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each analysis and region, whose score is the subjects' mean."""
    regions = scores.groupby(["analysis", "region"], sort=False)
    table = regions.agg(participants=("prefix", "size"), score=("score", "mean"), chance=("chance", "first"))
    for column in ("evidence", "validity"):
        table[column] = regions[column].agg(
            lambda cells: ", ".join(f"{count} {value}" for value, count in cells.value_counts().items())
        )
    return table.reset_index()


def _format_table(table: pd.DataFrame, key: str) -> list[str]:
    """Return aligned lines, with the best ``_MAX_ROWS`` rows for each value of the column ``key``."""
    counts = table.groupby(key, sort=False).size()
    ranks = table["score"].astype(float).groupby(table[key]).rank(method="first", ascending=False, na_option="bottom")
    cells = table[ranks <= _MAX_ROWS].astype(object).fillna(math.nan)
    for column in cells:
        cells[column] = cells[column].map(partial(format_cell, column=column))
    if "ci_low" in cells:
        cells["ci_low"] = (cells["ci_low"] + " to " + cells.pop("ci_high")).replace("n/a to n/a", "n/a")
    headers = _HEADERS | ({"score": "mean score"} if "participants" in cells else {})
    rows = [[headers.get(column, column) for column in cells], *cells.to_numpy()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(long := counts[counts > _MAX_ROWS]):
        lines.append(f"{format_list(long.index)}: these are the {_MAX_ROWS} best of up to {long.max():,} regions.")
    return lines


def _describe_further_tests(prefix: str, results: Results) -> Iterator[str]:
    """Yield a line for each of the most significant tests of compared analyses, covariates, levels and RSA models."""
    yield from (f"{prefix}: {answer}" for answer in [*list_answers(results), *list_level_answers(results)][:_MAX_ROWS])
    if size_limit := describe_min_p(results.metadata, max_count=4) * (not results.subject):
        yield f"{prefix}: {size_limit}"
    controls = set(results.scores["region"][results.scores["role"] == "control"])
    for table, template in _FURTHER_TESTS.items():
        rows = results.tables[table].dropna(subset="region").to_dict("records") if table in results.tables else []
        for row in sorted(rows, key=lambda row: row["p_fwe"])[:_MAX_ROWS]:
            estimate = template.format(**row)
            region = f"{row['region']} (control)" if row["region"] in controls else row["region"]
            test = "not tested" if math.isnan(row["p_fwe"]) else f"corrected p {format_p(row['p_fwe'])}"
            yield f"{prefix}, {region}: {estimate} ({test})."

"""The tables of each region's score and verdict, and of the samples and folds. Indices count from 0."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from bidsmvpa.analysis.verdict import compute_validities, list_unchecked, tabulate_checks
from bidsmvpa.domains import StatisticResult
from bidsmvpa.domains.tabular import tabulate_null
from bidsmvpa.inference.pvalues import ALPHA
from bidsmvpa.io.results import Results
from bidsmvpa.model_selection import Evaluation, Plan
from bidsmvpa.records import MISSING, TEST, Array, Finding
from bidsmvpa.records.cells import has_ambiguous_commas, parse_numbers

_SAMPLE_COLUMNS = ["session", "run", "chunk", "block", "onset", "duration", "label"]
# An events column of such a name keeps the prefix `events.`, so that a join with the predictions is unambiguous.
_RESERVED = (*_SAMPLE_COLUMNS, "sample", "subject", "task", "side", "item", "family", "region", "fold", "predicted")


def add_scores(results: Results, result: StatisticResult, evaluation: Evaluation, findings: Sequence[Finding]) -> None:
    """Add the ``result`` of the main score in the regions, and the checks. Long tables are built on first use."""
    plan, regions, null = evaluation.plan, evaluation.regions, evaluation.scores.null
    has_angles = plan.target.metric == "circular_r" and len(regions)
    errors = plan.compute_errors(evaluation.scores.decisions).mean(1) if has_angles else None
    evidence = np.array([test.evidence for test in evaluation.tests.values()], object)
    if evaluation.method.no_decoding:  # A model's symmetries can keep p above ALPHA, however many permutations it has.
        evidence[result.columns.get("min_p", np.zeros(len(regions))) > ALPHA] = "untestable"
    else:  # Without decoding, the measure that gives the score records its test.
        result.record_min_p(results.metadata)
    columns = {
        "region": list(regions.names),
        "role": list(regions.roles),
        "n_features": regions.sizes,
        "n_samples": len(plan.target.codes),
        "n_folds": len(plan.folds),
        "metric": results.metadata.metric,
        "score": result.columns["value"],
        "chance": plan.target.chance,
        **{name: result.columns.get(name, np.nan) for name in ("ci_low", "ci_high")},
        "mean_error": errors,
        "null_mean": null.mean(axis=1) if null.shape[1] else np.nan,
        **{name: result.columns.get(name, np.zeros(0)) for name in ("p", "p_fwe")},
        "evidence": evidence.tolist(),
        "validity": compute_validities(findings, regions.names),
        "unchecked": list_unchecked(findings, regions.names),
    }
    results.tables["scores"] = pd.DataFrame({name: values for name, values in columns.items() if values is not None})
    results.tables["checks"] = tabulate_checks(findings)
    if len(regions):
        decisions = evaluation.scores.decisions
        results.tables["null"] = partial(tabulate_null, result.points, null, "score")
        results.tables["foldscores"] = partial(_tabulate_folds, plan.to_picklable(), regions.names, decisions)
        results.arrays["null"] = null[0]


def _tabulate_folds(plan: Plan, regions: Sequence[str], decisions: Array) -> pd.DataFrame:
    folds = pd.DataFrame({"fold": range(len(plan.folds)), "n_test": np.bincount(plan.test_rows[0])})
    scores = np.column_stack([plan.score_fold(decisions, fold_index) for fold_index in folds["fold"]])
    return pd.DataFrame({"region": regions}).join(folds, how="cross").assign(score=scores.ravel())


def add_sample_tables(results: Results, evaluation: Evaluation, findings: Sequence[Finding]) -> None:
    """Add the tables of the samples, the folds and the checks' details. Most are built on first use."""
    plan, tables = evaluation.plan, results.tables
    tables["samples"] = partial(tabulate_samples, evaluation.samples.table, plan.layout.block)
    tables["folds"] = partial(tabulate_folds, plan.folds)
    if results.metadata.tuned:
        tables["innerfolds"] = partial(tabulate_inner_folds, [plan.get_inner_folds(fold).folds for fold in plan.folds])
    if draws := {str(finding.region): finding.draws for finding in findings if finding.draws is not None}:
        tables["randomruns"] = partial(_tabulate_random_runs, draws)
    add_check_tables(results, findings)
    if (timing := evaluation.samples.timing) is not None:
        tables["timing"] = pd.DataFrame({"onset_shift": timing.columns, "explained": timing.mean().to_numpy()})


def add_check_tables(results: Results, findings: Sequence[Finding]) -> None:
    """Add the tables that the rows of ``findings`` make up."""
    for key in {finding.table for finding in findings if finding.rows}:
        rows = [row for finding in findings if finding.table == key for row in finding.rows or ()]
        results.tables[key] = partial(pd.DataFrame, rows)


def _tabulate_random_runs(draws: dict[str, Array]) -> pd.DataFrame:
    table = tabulate_null(pd.DataFrame({"region": list(draws)}), np.array(list(draws.values())), "score", "draw")
    return table.assign(runs=np.where(table["draw"] == 0, "true", "random"))


def tabulate_samples(table: pd.DataFrame, blocks: Array) -> pd.DataFrame:
    """Return the samples' table as it is stored, with every events column."""
    columns = ["subject"] if "subject" in table and table["subject"].nunique() > 1 else []
    columns += _SAMPLE_COLUMNS + [name for name in ("task", "side", "item", "family") if name in table]
    samples = table.assign(block=blocks).reindex(columns=columns)
    for column in table:
        name = column.removeprefix("events.")
        if name not in (column, "onset", "duration"):
            is_reserved = name in _RESERVED or name.startswith("decision_")
            samples[column if is_reserved else name] = _as_numbers_if_exact(table[column])
    return samples.rename_axis("sample").reset_index()


def _as_numbers_if_exact(cells: pd.Series) -> pd.Series:
    """Text that a number would change, such as 007 or a long time stamp, stays text."""
    cells = cells.mask(cells.eq(MISSING))
    texts = cells.dropna().astype(str)
    values = parse_numbers(texts)
    if not np.isfinite(values).all() or texts.str.match(r"-?0\d").any() or has_ambiguous_commas(list(texts)):
        return cells
    is_exact = all(abs(float(f"{value:.10g}") - value) <= 1e-7 for value in values)
    return pd.Series(values, texts.index).reindex(cells.index) if is_exact else cells


def tabulate_folds(folds: Array, test_label: str = "test") -> pd.DataFrame:
    """Return a row for each fold and each sample that it uses."""
    fold, sample = np.nonzero(folds)
    side = pd.Categorical.from_codes((folds[fold, sample] == TEST).astype(int), ["train", test_label])
    return pd.DataFrame({"fold": fold, "sample": sample, "side": side})


def tabulate_inner_folds(nested: Sequence[Array]) -> pd.DataFrame:
    """Return the same for the inner folds of each outer fold."""
    parts = [tabulate_folds(inner, "validation").rename(columns={"fold": "inner"}) for inner in nested]
    return pd.concat(parts, keys=range(len(parts)), names=["fold"]).reset_index("fold").reset_index(drop=True)

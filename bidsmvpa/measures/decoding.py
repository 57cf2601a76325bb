"""Decoding: how well a model predicts the target from held-out samples. The verdict rests on this score."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bidsmvpa.domains import Domain, Regions, Statistic, StatisticResult, TimeCourses
from bidsmvpa.engine.model import predict_classes
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.errors import UsageError, format_list
from bidsmvpa.inference.intervals import bootstrap_peak_interval, find_peak_times
from bidsmvpa.inference.pvalues import run_permutation_test
from bidsmvpa.io.results import Results, Subjects, stack_tables
from bidsmvpa.measures.measure import Measure, Values
from bidsmvpa.model_selection import Evaluation, Pipeline, iter_scores, make_plan
from bidsmvpa.model_selection.cross_validation import compute_intervals
from bidsmvpa.model_selection.generalisation import estimate_generalization_memory, evaluate_times
from bidsmvpa.options import Method
from bidsmvpa.options.catalogue import METRIC_LABELS
from bidsmvpa.options.settings import with_default_model
from bidsmvpa.options.tokens import collect_levels
from bidsmvpa.records import (
    Array,
    Data,
    FeatureSets,
    Samples,
    Seeds,
    Target,
    find_first_rows,
    find_unique,
    has_split_groups,
)
from bidsmvpa.records.metadata import Metadata
from bidsmvpa.runtime.executor import Executor
from bidsmvpa.samples.glm.regressors import count_residual_rows

_MAX_WHITENED_BATCH_BYTES = 180 * 2**20


def describe_score(metadata: Metadata) -> Statistic:
    """Describe the main score. Measures that vary the decoding derive their statistics from it."""
    label = METRIC_LABELS.get(metadata.metric, metadata.metric)
    score = Statistic(
        "score", label, metadata.chance, (0 if metadata.classes else -1, 1), is_continuous=metadata.no_decoding
    )
    if metadata.no_decoding or label == "distinctness":
        score = replace(score, bounds=(-1, 1) if label.startswith("Spearman") else Statistic.bounds)
    score = score.to_transfer() if metadata.is_sign_flipped else score
    return replace(score, table="scores", map_prefix="", columns=Statistic.columns[1:])  # Without n_subjects.


def estimate_decoding_memory(evaluation: Evaluation, model: Pipeline, whiten: str) -> tuple[float, float]:
    """Estimate the bytes of the residuals, and those of each thread that fits ``model`` to the regions."""
    samples, regions, plan = evaluation.samples, evaluation.regions, evaluation.plan
    sample_count, largest = len(samples.table), int(regions.sizes.max())
    solver = model.models[0]
    product_count = 0
    for size in set(regions.sizes.tolist()):
        is_primal = Patterns(np.zeros((sample_count, 0)), np.empty((0, size))).is_tall and not solver.needs_gram
        product_count = max(product_count, (sample_count + size) * size if is_primal else 2 * sample_count**2)
    per_thread = 8 * product_count * (2 + len(model.models))
    if plan.target.distinctness:
        per_thread = 48 * sample_count**2
    if model.batch_size == 1:
        per_thread += 32 * sample_count * largest
    if not samples.operators or whiten == "none":
        return 0, per_thread
    is_forced = whiten == "full"
    feature_count = evaluation.feature_count if is_forced else len(find_unique(regions.indices))
    row_count = min(count_residual_rows(feature_count), sum(len(operator.times) for operator in samples.operators))
    copy_count = 0 if solver.is_rotation_invariant and not model.select else 4
    batch_bytes = 24 * sample_count * plan.target.width * min(1 + evaluation.method.permutations, 1024)
    per_thread += 4 * largest * (row_count + sample_count * copy_count) + 24 * min(row_count, largest) * row_count
    return 4 * row_count * feature_count, per_thread + min(batch_bytes, _MAX_WHITENED_BATCH_BYTES)


class Decoding(Measure):
    """The main measure, unless the target is a forward model's stimuli."""

    needs_classes = False
    uses_model = True

    @classmethod
    def plan_evaluation(cls, samples: Samples, method: Method, regions: FeatureSets, executor: Executor) -> Evaluation:
        """Choose the folds, the permutations and the model. This needs no data."""
        is_numeric = not samples.target.classes
        method, default = with_default_model(method, is_numeric), with_default_model(Method(), is_numeric)
        plan = make_plan(samples, method)
        baseline = Pipeline.from_options(default.model, default.param, regress=is_numeric)
        baseline = baseline.configure_rebalancing(samples.target, regions)
        if plan.target.distinctness:
            _validate_without_model(method, samples)
            return Evaluation(samples, regions, method, plan, replace(baseline, name="none", params=({},)), executor)
        model = Pipeline.from_options(method.model, method.param, method.select, regress=is_numeric)
        model = replace(model, hrfs=samples.hrfs).configure_rebalancing(samples.target, regions)
        if not is_numeric:
            model = model.encode_class_weights(_to_input_format(np.arange(plan.target.width), plan.target).tolist())
        items = plan.layout.item
        inner_folds = (plan.get_inner_folds(fold).folds for fold in plan.folds)
        if model.tuned and items is not None and any(has_split_groups(folds, items).any() for folds in inner_folds):
            raise UsageError(
                "Tuning must hold out items within each training side too, and these are too few: each class needs "
                "three or more. Give --param and --select one value each."
            )
        return Evaluation(samples, regions, method, plan, model, executor, baseline_model=baseline)

    @classmethod
    def list_statistics(cls, metadata: Metadata) -> list[Statistic]:
        return [describe_score(metadata)]

    def iter_values(self, domain: Domain, data: Data, sets: FeatureSets) -> Iterator[dict[str, Values]]:
        evaluation = self.evaluation
        if domain.is_map:
            for scores in iter_scores(data, self.plan, evaluation.model, sets, evaluation.executor, "Searchlight"):
                yield {"score": Values(scores.values)}
            return
        if isinstance(domain, Regions):
            scores, tests = evaluation.scores, list(evaluation.tests.values())
        else:
            assert evaluation.samples.over_time
            points, executor = evaluation.samples.over_time, evaluation.executor
            scores = evaluate_times(data, self.plan, evaluation.model, sets, points, executor)
            evaluation.time_decisions[sets.names[0]] = scores.decisions
            tests = run_permutation_test(scores.values)
        yield {"score": Values(scores.values, compute_intervals(self.plan, tests, scores.decisions, sets.sizes))}

    def estimate_memory(self) -> tuple[float, float]:
        evaluation, points = self.evaluation, self.evaluation.samples.over_time
        shared, per_thread = estimate_decoding_memory(evaluation, evaluation.model, evaluation.samples.metadata.whiten)
        if not points or not points.training:
            return shared, per_thread
        size = int(evaluation.regions.sizes.max())
        further = estimate_generalization_memory(self.plan, evaluation.model, size, points.slice_count)
        return shared + further[0], per_thread + further[1]

    def add_outputs(self, results: Results) -> None:
        """Add the predictions. Their tables are built lazily, since that takes longer than a small analysis does."""
        evaluation, target = self.evaluation, self.plan.target
        if target.distinctness:
            return
        arguments = (target, self.plan.test_rows, evaluation.regions.names, evaluation.predictions)
        decisions = None
        if target.classes:
            decisions = evaluation.model.models[0].normalize_decisions(evaluation.scores.decisions)
            results.tables["confusion"] = partial(_tabulate_confusion, *arguments)
        results.tables["predictions"] = partial(_tabulate_predictions, *arguments, decisions)
        results.arrays["held_out"] = held_out = _to_input_format(evaluation.predictions[0], target)
        results.arrays["predictions"] = _select_first_predictions(held_out, self.plan.test_rows[1], len(target.codes))
        if evaluation.time_decisions:
            _add_time_predictions(results, evaluation.over_time)
        if evaluation.model.tuned:
            results.tables["tuning"] = pd.DataFrame(self._iter_tuning(), columns=["region", "fold", "parameters"])

    @classmethod
    def add_summaries(cls, results: Results, result: StatisticResult, seeds: Seeds) -> None:
        """Add each region's peak in time, with its interval in the group."""
        if not isinstance(result.domain, TimeCourses):
            return
        results.metadata.timecourse = result.domain.summarize(result)
        times, rows = result.domain.times, []
        for _, course in result.to_table().groupby("region", sort=False):
            peak = course[course["time"] == find_peak_times(times, course["score"].to_numpy())].iloc[0].to_dict()
            if result.subject_values is not None:
                curves = result.subject_values[:, course.index]
                low, high = bootstrap_peak_interval(curves[np.isfinite(curves[:, 0])], times, seeds("peaks"))
                peak |= {"time_low": min(low, peak["time"]), "time_high": max(high, peak["time"])}
            rows.append(peak)
        columns = ["region", "time", "time_low", "time_high", "score", "p_fwe", "p_cluster"]
        results.tables["peaks"] = pd.DataFrame(rows).filter(columns)

    @classmethod
    def add_group_outputs(cls, results: Results, subjects: Subjects) -> None:
        """Add the tuned parameters, and the confusions. Their ``share`` weighs subjects equally, as the score does."""
        if all(subject.has("tuning") for subject in subjects.values()):
            results.tables["tuning"] = stack_tables(subjects, "tuning")[["subject", "region", "fold", "parameters"]]
        if results.has("timecourse") and all("mean_error" in one.tables["timecourse"] for one in subjects.values()):
            errors = stack_tables(subjects, "timecourse").groupby(["region", "time"])["mean_error"].mean()
            results.tables["timecourse"] = results.tables["timecourse"].join(errors, on=["region", "time"])
        if all(subject.has("confusion") for subject in subjects.values()):
            rows = stack_tables(subjects, "confusion")
            fractions = rows["count"] / rows.groupby(["subject", "region", "label"])["count"].transform("sum")
            rows["share"] = fractions / rows.groupby(["region", "label"])["subject"].transform("nunique")
            cells = rows.groupby(["region", "label", "predicted"], sort=False)
            results.tables["confusion"] = cells[["count", "share"]].sum().reset_index()

    def _iter_tuning(self) -> Iterator[tuple[str, int, str]]:
        data, regions, model = self.evaluation.samples.data, self.evaluation.regions, self.evaluation.model
        for index, region in enumerate(regions.names):
            patterns = Patterns.from_data(data, regions[index][None], self.plan.centring_groups)
            for fold, params in enumerate(model.select_candidates(patterns, model.make_batch(self.plan))):
                yield region, fold, json.dumps(params, default=str)


def _validate_without_model(method: Method, samples: Samples) -> None:
    options = {
        "--model": method.model is not None,
        "--param": method.param,
        "--select": method.select,
        "--learning-curve": vars(method)["learning_curve"],
        "--relate": method.relate and not method.reinstatement,
        "the list for --hrf": samples.hrfs,
        "model from --robustness": "model" in collect_levels(method.robustness or ()),
    }
    if names := [name for name, value in options.items() if value]:
        raise UsageError(f"--metric distinctness trains no model. Omit {format_list(names)}, or use another metric.")


def _to_input_format(predictions: Array, target: Target) -> Array:
    """Convert to the labels, or to the units and shape, of the ``y`` that the user passed."""
    assert target.original_labels is not None
    if target.classes:
        return target.original_labels[find_first_rows(target.codes)][predictions]
    return _to_input_units(predictions, target.period).reshape(-1, *target.original_labels.shape[1:])


def _to_input_units(values: Array, period: float | None) -> Array:
    """With a ``period``, convert a sine and a cosine to one angle."""
    if not period:
        return values
    radians = np.arctan2(values[..., :1], values[..., 1:])
    return (radians * period / (2 * np.pi)).round(9) % period


def _select_first_predictions(held_out: Array, samples: Array, sample_count: int) -> Array:
    """Return each sample's prediction from the first fold that tests it, masked if none does."""
    tested, first_indices = np.unique(samples, return_index=True)
    if len(tested) == sample_count:
        return held_out[first_indices]
    predictions = np.ma.masked_all((sample_count, *held_out.shape[1:]), held_out.dtype)
    predictions[tested] = held_out[first_indices]
    return predictions


def _tabulate_predictions(
    target: Target, test_rows: Sequence[Array], regions: Sequence[str], predictions: Array, decisions: Array | None
) -> pd.DataFrame:
    fold, sample = test_rows
    truth = np.broadcast_to(target.codes[sample], predictions.shape[:2])
    if target.values is None:
        label = pd.Categorical.from_codes(truth.ravel(), target.classes)
        predicted = pd.Categorical.from_codes(predictions.ravel(), target.classes)
    else:
        label = _to_input_units(target.values[truth], target.period).ravel()
        predicted = _to_input_units(predictions, target.period).ravel()
    width = len(label) // truth.size
    region, row, column = np.indices((*truth.shape, width)).reshape(3, -1)
    table = pd.DataFrame({"region": pd.Categorical.from_codes(region, regions)})
    table = table.assign(fold=fold[row], sample=sample[row], label=label, predicted=predicted)
    if decisions is not None:
        names = [f"decision_{name}" for name in target.classes]
        return table.join(pd.DataFrame(decisions.reshape(len(table), -1), columns=names))
    return table.assign(column=column) if width > 1 else table


def _add_time_predictions(results: Results, evaluation: Evaluation) -> None:
    """Add each held-out prediction at each time and, for an angle, the time course's mean error."""
    plan, decisions = evaluation.plan, np.concatenate(list(evaluation.time_decisions.values()))
    if plan.target.period:
        results.tables["timecourse"]["mean_error"] = plan.compute_errors(decisions).mean(axis=1)
    arguments = plan.target, plan.test_rows, predict_classes(decisions) if plan.target.classes else decisions
    points, sample_numbers = results.tables["timecourse"][["region", "time"]], evaluation.samples.table.index
    results.tables["timepredictions"] = partial(_tabulate_time_predictions, *arguments, points, sample_numbers)


def _tabulate_time_predictions(
    target: Target, test_rows: Sequence[Array], predictions: Array, points: pd.DataFrame, sample_numbers: pd.Index
) -> pd.DataFrame:
    table = _tabulate_predictions(target, test_rows, list(map(str, points.index)), predictions, None)
    coordinates = points.astype({"region": "category"}).iloc[table.pop("region").cat.codes].reset_index(drop=True)
    return coordinates.join(table.assign(sample=sample_numbers[table["sample"]]))


def _tabulate_confusion(target: Target, rows: Sequence[Array], regions: Sequence[str], codes: Array) -> pd.DataFrame:
    names = {"region": regions, "label": target.classes, "predicted": target.classes}
    shape = tuple(map(len, names.values()))
    cells = np.ravel_multi_index((np.arange(len(regions))[:, None], target.codes[rows[1]], codes), shape)
    cells, counts = np.unique(cells, return_counts=True)
    columns = map(pd.Categorical.from_codes, np.unravel_index(cells, shape), names.values())
    return pd.DataFrame({**dict(zip(names, columns)), "count": counts})

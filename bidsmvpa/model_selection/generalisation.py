"""Apply a fitted model to new samples, in order to train at one time and test at every other.

The test times are passed as probes (extra samples that are only predicted), so every model works. A linear model needs
just one probe for each axis of its training data, which gives its weights. The rest is then one matrix product.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import scipy.linalg

from bidsmvpa.engine.metrics import make_scorer
from bidsmvpa.engine.model import Batch
from bidsmvpa.engine.patterns import TILE_SIZE, Patterns
from bidsmvpa.engine.whitening import Whitener
from bidsmvpa.model_selection.cross_validation import (
    ColumnScorer,
    Scores,
    choose_column_count,
    evaluate,
    iter_batches,
    make_distinctness_scorer,
)
from bidsmvpa.model_selection.distinctness import HeldApartPairs, factorize_hat_matrix
from bidsmvpa.model_selection.pipeline import Pipeline
from bidsmvpa.model_selection.plan import Plan
from bidsmvpa.records import TEST, TRAIN, UNUSED, Array, Data, FeatureSets, InnerFolds, TimePoints
from bidsmvpa.runtime.executor import Executor
from bidsmvpa.samples.glm.regressors import count_residual_rows

_MIN_DECISION = -1e30  # Replaces the -inf of a class that is never predicted.
_MAX_PROBES = 1024
_MAX_BLOCK_DECISIONS = 2**18  # Few enough decision values to stay in the CPU cache.
_BLOCK_COLUMNS = 256
_MAX_SIMILARITIES = 2**21
_LINEAR_BATCH_COLUMNS = 1024


def _predict_probes(probes: Array, model: Pipeline, X: Array, batch: Batch) -> Array:
    """Train on the only fold of ``batch``, and return decision values of shape (probes, classes, targets)."""
    count = len(probes)

    def make_inner_folds(outer: Array) -> InnerFolds:
        inner = batch.make_inner_folds(batch.folds[0] if outer[-1] == TEST else outer[:-count])
        return InnerFolds(np.pad(inner.folds, ((0, 0), (0, count))), np.pad(inner.strata, (0, count)))

    codes = np.pad(batch.codes, ((0, 0), (0, count), (0, 0)))
    fold = np.append(np.where(batch.folds[0] == TRAIN, TRAIN, UNUSED), np.full(count, TEST)).astype(batch.folds.dtype)
    strata = np.pad(batch.strata, (0, count))
    padded = replace(batch, codes=codes, folds=fold[None], strata=strata, make_inner_folds=make_inner_folds)
    patterns = Patterns(np.vstack([X, probes]), np.arange(X.shape[1])[None], is_single_fold=True, probe_count=count)
    decide = model.prepare(patterns)
    return np.concatenate([decide(part)[0] for part in padded.split_targets(model.batch_size)], axis=2)


def extract_linear_rule(model: Pipeline, X: Array, batch: Batch) -> tuple[Array, Array, Array]:
    """Return a linear model's ``mean``, ``axes`` and ``weights``. Its decision is ``(x - mean) @ axes.T @ w + w0``.

    ``weights`` has the shape (axes + 1, classes, targets), with ``w0`` last. The axes span the training data.
    """
    axes = X[batch.folds[0] == TRAIN]  # Overwritten in place, since each copy is as large as the region.
    mean, std = axes.mean(axis=0), np.sqrt(axes.var(axis=0).mean()) or 1.0
    axes -= mean
    is_wide = X.shape[1] > len(axes)
    axes = scipy.linalg.qr(axes.T, overwrite_a=True, mode="economic")[0].T if is_wide else np.eye(X.shape[1])
    weights = _predict_probes(np.vstack([mean + std * axes, mean]), model, X, batch).clip(_MIN_DECISION)
    weights[:-1] -= weights[-1]
    return mean, axes / std, weights


def _choose_probe_column_count(plan: Plan, model: Pipeline, time_count: int) -> int:
    """Each batch of columns whitens every fold again, so take as many as the decisions at all test times allow."""
    step = max(_MAX_PROBES // int((plan.folds == TEST).sum(axis=1).max()), 1)
    return choose_column_count(plan, model, 2 * min(step, time_count) if model.whitens else 1)


def estimate_generalization_memory(plan: Plan, model: Pipeline, size: int, time_count: int) -> tuple[int, int]:
    """Estimate the shared bytes and those of each thread, to train on ``size`` features and test at every time."""
    fold_count, sample_count = plan.folds.shape
    rank = min(size, sample_count)
    shared = 4 * time_count * sample_count * (size + rank) + 8 * fold_count * min(size, count_residual_rows(size)) ** 2
    if model.select or not model.models[0].is_linear(model.make_batch(plan)):
        probe_count = min(_MAX_PROBES, time_count * sample_count // fold_count)
        column_count = _choose_probe_column_count(plan, replace(model, whitens=True), time_count)
        decision_count = fold_count * probe_count * plan.target.width * column_count
        return shared, 8 * size * (3 * sample_count + 4 * probe_count) + 16 * decision_count
    weight_count = (fold_count + 6) * rank * plan.target.width * _LINEAR_BATCH_COLUMNS
    return shared, 48 * size * sample_count + 4 * time_count * sample_count * rank + 4 * weight_count


def iter_generalization(
    data: Data, plan: Plan, model: Pipeline, sets: FeatureSets, executor: Executor
) -> Iterator[Array]:
    """Yield scores of shape (1, test times, columns) for each training time. ``sets`` are one region at each time."""
    batches = _iter_training_sets(data, plan, model, sets, executor, np.arange(len(sets)), with_decisions=False)
    return (batch["values"] for batch in batches)


def evaluate_times(
    data: Data, plan: Plan, model: Pipeline, sets: FeatureSets, points: TimePoints, executor: Executor
) -> Scores:
    """Test one region at each time of ``sets``. Each fold trains at that time, or once on ``points.training``."""
    if not points.training:
        return evaluate(data, plan, model, sets, executor, "Time points")
    slices = points.make_feature_sets(sets[0], with_training=True)
    (batch,) = _iter_training_sets(data, plan, model, slices, executor, np.array([len(sets)]), with_decisions=True)
    return Scores(batch["values"][0, :-1], batch["decisions"][:-1].astype(float))


def _iter_training_sets(
    data: Data, plan: Plan, model: Pipeline, sets: FeatureSets, executor: Executor, indices: Array, with_decisions: bool
) -> Iterator[dict[str, Array]]:
    """Train on each of the sets at ``indices``, and test on all. ``decisions`` are those of the observed target."""
    column_count = _choose_probe_column_count(plan, model.bind_data(data), len(sets))
    model = replace(model.bind_data(data), whitens=False)
    region = _Region(data, plan, sets)
    if plan.target.distinctness:
        return _iter_distinctness(region, plan, executor, indices)
    is_linear = not model.select and model.models[0].is_linear(model.make_batch(plan))
    column_batches = plan.split_columns(_LINEAR_BATCH_COLUMNS if is_linear else column_count)
    score = _score_by_weights if is_linear else _score_by_probes

    def make_folds(time: int, batch: Batch) -> list[_Fold]:
        return [_Fold(region, time, fold, model) for fold in batch.split_folds()]

    def score_columns(time: int, columns: range) -> dict[str, Array]:
        batch = model.make_batch(plan, columns)
        values = {"values": score(make_folds(time, batch), batch, len(sets)).round(12)[None]}
        if columns.start or not with_decisions:
            return values
        folds = make_folds(time, model.make_batch(plan))
        if is_linear:
            parts = [samples @ weights[..., 0] for samples, weights in map(_Fold.extract_linear_rule, folds)]
            return {**values, "decisions": np.concatenate(parts, axis=1)}
        return {**values, "decisions": np.concatenate(list(_iter_probe_decisions(folds, len(sets))))[..., 0]}

    def prepare(times: Array) -> ColumnScorer:
        return partial(score_columns, times[0])

    return iter_batches(prepare, list(indices[:, None]), lambda _: column_batches, executor, "Generalising over time")


def _iter_distinctness(region: _Region, plan: Plan, executor: Executor, indices: Array) -> Iterator[dict[str, Array]]:
    """The similarities between two times are the products of their hat matrices' factors."""
    pairs, score = HeldApartPairs.from_layout(plan.target, plan.folds, plan.layout), make_distinctness_scorer(plan)
    groups = pairs.groups
    whiten = region.get_transform(np.full(len(groups), TRAIN, np.int8).tobytes())
    factors = np.array([factorize_hat_matrix(whiten(X.astype(float)), groups) for X in region.patterns])
    batches = np.array_split(factors, min(1 + len(factors) * len(groups) ** 2 // _MAX_SIMILARITIES, len(factors)))

    def score_time(train: Array) -> dict[str, Array]:
        similarities = (tests @ train.T for tests in batches)
        values, decisions = zip(*((score(hats), pairs.compute_decisions(hats)) for hats in similarities))
        return {"values": np.vstack(values)[None], "decisions": np.vstack(decisions)}

    return executor.map("Generalising over time", score_time, list(factors[indices]))


class _Region:
    """One region at all times, with a cache of each fold's values that do not depend on the training time."""

    def __init__(self, data: Data, plan: Plan, sets: FeatureSets) -> None:
        by_time = [Patterns.from_data(data, sets[time][None], plan.centring_groups) for time in range(len(sets))]
        self.whitener = Whitener(by_time[0], data.noise) if data.noise else None
        self.patterns = np.empty((len(sets), len(plan.target.codes), sets.sizes[0]), data.versions[0].dtype)
        for time, patterns in enumerate(by_time):
            stacked = self.whitener.scale_patterns(patterns, False, float) if self.whitener else patterns.stack()
            self.patterns[time] = stacked[0].T
        self.origin = self.patterns[0].mean(axis=0)
        self.scale = float(np.abs(self.patterns[0] - self.origin).max()) or 1.0
        self.get_transform = lru_cache(len(plan.folds))(self._make_transform)
        self.get_test_samples = lru_cache(len(plan.folds))(lambda fold: np.concatenate([*self.iter_test_samples(fold)]))

    def _make_transform(self, fold: bytes) -> Callable[[Array], Array]:
        """Return the fold's whitening transform for arrays of shape (rows, features)."""
        if not self.whitener:
            return lambda rows: rows
        transform = self.whitener.make_zca_transform(np.frombuffer(fold, np.int8))
        return lambda rows: transform(rows.T[None])[0].T

    def iter_test_samples(self, fold: bytes) -> Iterator[Array]:
        """Yield tiles (times, test samples, features and a constant), shifted and scaled to suit float32."""
        step = max(4 * TILE_SIZE // self.patterns[0].size, 1)
        for start in range(0, len(self.patterns), step):
            samples = (
                self.patterns[start : start + step, np.frombuffer(fold, np.int8) == TEST] - self.origin
            ) / self.scale
            yield np.pad(samples.astype(np.float32), ((0, 0), (0, 0), (0, 1)), constant_values=1)


class _Fold:
    """One fold's model, trained at one time."""

    def __init__(self, region: _Region, time: int, batch: Batch, model: Pipeline) -> None:
        self.region = region
        self.batch = batch
        self.model = model
        self.key = batch.folds[0].astype(np.int8).tobytes()
        self.whiten = region.get_transform(self.key)
        self.time = time
        self.test = next(batch.iter_splits())[1]

    def whiten_samples(self) -> Array:
        """Return the samples at the training time. They are not retained, since all folds exist at once."""
        return self.whiten(self.region.patterns[self.time].astype(float))

    def extract_linear_rule(self) -> tuple[Array, Array]:
        """Return the test samples as (times, samples, axes), and the weights as (axes, classes, targets)."""
        mean, axes, weights = extract_linear_rule(self.model, self.whiten_samples(), self.batch)
        directions = self.whiten(axes).T
        projection = np.zeros((len(mean) + 1, len(axes) + 1))  # From test samples to axes, with the constant last.
        projection[:-1, :-1] = self.region.scale * directions
        projection[-1] = np.append(self.region.origin @ directions - axes @ mean, 1)
        if len(axes) < len(mean):  # Caching the test samples of so wide a region would double its memory.
            projection = projection.astype(np.float32)
            parts = self.region.iter_test_samples(self.key)
            return np.concatenate([samples @ projection for samples in parts]), weights.astype(np.float32)
        return self.region.get_test_samples(self.key), np.tensordot(projection, weights, 1).astype(np.float32)


def _score_by_weights(folds: list[_Fold], batch: Batch, time_count: int) -> Array:
    test_samples, weights = zip(*(fold.extract_linear_rule() for fold in folds))
    edges = np.cumsum([0, *(len(fold.test) for fold in folds)])
    width = weights[0].shape[1]
    scores = np.empty((time_count, batch.codes.shape[2]))
    for first, part in zip(range(0, scores.shape[1], _BLOCK_COLUMNS), batch.split_targets(_BLOCK_COLUMNS)):
        columns = slice(first, first + _BLOCK_COLUMNS)
        score = make_scorer(part)
        matrices = [np.ascontiguousarray(array[:, :, columns]).reshape(len(array), -1) for array in weights]
        step = max(_MAX_BLOCK_DECISIONS // (edges[-1] * matrices[0].shape[1]), 1)
        buffer = np.empty((step, edges[-1], matrices[0].shape[1]), np.float32)
        for start in range(0, time_count, step):
            decisions = buffer[: time_count - start]
            for samples, matrix, low, high in zip(test_samples, matrices, edges, edges[1:]):
                np.matmul(samples[start : start + step], matrix, out=decisions[:, low:high])
            scores[start : start + step, columns] = score(decisions.reshape(*decisions.shape[:2], width, -1))
    return scores


def _score_by_probes(folds: list[_Fold], batch: Batch, time_count: int) -> Array:
    return np.vstack(list(map(make_scorer(batch), _iter_probe_decisions(folds, time_count))))


def _iter_probe_decisions(folds: list[_Fold], time_count: int) -> Iterator[Array]:
    """Yield decision values of shape (consecutive times, held-out rows, classes, targets)."""
    step = max(_MAX_PROBES // max(len(fold.test) for fold in folds), 1)

    def predict(fold: _Fold, start: int) -> Array:
        samples = fold.region.patterns[start : start + step, fold.test]
        probes = fold.whiten(samples.reshape(-1, samples.shape[2]).astype(float))
        decisions = _predict_probes(probes, fold.model, fold.whiten_samples(), fold.batch)
        return decisions.reshape(*samples.shape[:2], *decisions.shape[1:])

    for start in range(0, time_count, step):
        yield np.concatenate([predict(fold, start) for fold in folds], axis=1)

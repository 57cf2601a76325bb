"""The alternatives of a design, prepared once and then tested on any set of features."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from bidsmvpa.checks.alternatives.judgement import Alternative
from bidsmvpa.checks.units import Units, build_averaging
from bidsmvpa.engine.patterns import center_by_group
from bidsmvpa.inference.attribution import Attribution, SharedPattern, find_basis, measure_association
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Nuisance, Samples, factorize_columns, find_first_rows, take_evenly
from bidsmvpa.samples.nuisances import collect_nuisances

_SCALED_KINDS = ("duration", "gaps", "events")
_UNITS_PER_REGRESSOR = 2.5
# Relative to the largest regressor. Smaller combinations are traces of the estimator, which depends on the classes.
_TOLERANCE, _SCALED_TOLERANCE = 0.03, 0.001
_MAX_EXACT_FIT, _MAX_APPROXIMATE_FIT = 0.99, 0.9  # A spline's residual can resemble the classes, unlike a level's.
_MIN_AMPLITUDE_RATIO, _DEFAULT_AMPLITUDE_RATIO = 5.0, 10.0  # Of a whole response to the classes' differences.
_MAX_MEASURED_FEATURES = 2000
_MIN_COPY_FIT = 0.95
_MAX_JOINED_P = 0.2


class _Candidate(NamedTuple):
    row: Alternative
    attribution: Attribution
    gain: float  # The class difference that a response of unit amplitude leaves in the samples, if that is known.


class Candidates:
    """The design's part of the test of every alternative."""

    def __init__(self, evaluation: Evaluation) -> None:
        signals, nuisances = collect_nuisances(evaluation.samples)
        self.is_empty = not nuisances
        if self.is_empty:
            return
        self._has_glm = bool(evaluation.samples.events)
        self._units = units = Units.from_plan(evaluation.plan)
        self._classes = find_basis(units.reduce(signals), _SCALED_TOLERANCE * units.measure_scale(signals))
        self._whole = Attribution.from_weights(self._classes, np.ones(self._classes.shape[1]), units.degrees_of_freedom)
        scores = _decode_nuisances(evaluation, nuisances)
        self._candidates = [candidate for pair in zip(nuisances, scores) for candidate in self._prepare(*pair)]
        if not evaluation.plan.target.classes:  # Such as the target in other units, or standardised within runs.
            copies = {
                row.nuisance
                for row, _, _ in self._candidates
                if row.association > _MIN_COPY_FIT and row.kind != "items"
            }
            for row, _, _ in self._candidates:
                row.role = "restating" if row.role == "recorded" and row.nuisance in copies else row.role
        if evaluation.samples.metadata.estimator == "condition" and evaluation.samples.events:
            tests = _measure_trial_associations(evaluation.samples)
            nested = {(nuisance.name, nuisance.kind) for nuisance in nuisances if nuisance.value_count} & tests.keys()
            for row, _, _ in self._candidates:
                # The items' values have one mean in each class, so they predict the class of these samples anyway.
                trial_test = tests.get(key := (row.nuisance, row.kind), (0, 1))
                if trial_test[1] < row.p or key in nested:
                    row.association, row.p = trial_test

    def list_associations(self) -> list[Alternative]:
        """Return what the design alone says of each alternative."""
        return [_limit_loss(row, gain * _DEFAULT_AMPLITUDE_RATIO) for row, _, gain in self._candidates]

    def test_features(self, X: Array, columns: Array, region: str | None) -> tuple[list[Alternative], Alternative]:
        """Return each alternative with its loss in these ``columns`` of ``X``, and a row with only the effect."""
        attributions = [self._whole, *(candidate.attribution for candidate in self._candidates)]
        factor = self._units.compute_factor(X, columns)
        products = self._units.mask.multiply(factor, np.hstack([attribution.vectors for attribution in attributions]))
        parts = np.split(products, np.cumsum([len(attribution.weights) for attribution in attributions])[:-1], axis=1)
        effect, *losses = (attribution.estimate(factor, part) for attribution, part in zip(attributions, parts))
        ratio = self._measure_amplitude_ratio(X[:, take_evenly(columns, _MAX_MEASURED_FEATURES)])
        rows = []
        for (row, _, gain), loss in zip(self._candidates, losses):
            row = replace(row, region=region, effect=effect.value, effect_error=effect.error, loss=loss.value)
            row.loss_error, row.inseparable = loss.error, loss.inseparable * (row.role != "restating")
            rows.append(_limit_loss(row, gain * max(ratio, _DEFAULT_AMPLITUDE_RATIO * (row.kind == "events"))))
        return rows, Alternative(region, "", "", "", "named", effect=effect.value, effect_error=effect.error)

    def _prepare(self, nuisance: Nuisance, score: float) -> Iterator[_Candidate]:
        """Yield the test of ``nuisance``. Either side of a cross-classification can spoil it, so each has its own."""
        units, classes, is_scaled = self._units, self._classes, nuisance.kind in _SCALED_KINDS
        values = units.reduce(nuisance.values)
        tolerance = (_SCALED_TOLERANCE if is_scaled else _TOLERANCE) * units.measure_scale(nuisance.values, is_scaled)
        check = "order" if nuisance.kind == "time" else "nuisance"
        row = Alternative(None, check, nuisance.name, nuisance.kind, nuisance.role, score=score)
        if nuisance.kind == "items":
            row.association, row.p = measure_association(
                classes, find_basis(values, tolerance), units.degrees_of_freedom
            )
            test = Attribution.from_items(classes, values, units.mask, units.degrees_of_freedom)
            if row.role == "recorded" and not test.weights.any():  # Each sample of a class averages the same items.
                row.role = "restating"
            yield _Candidate(row, test, np.inf)
            return
        if nuisance.kind == "combination":
            if (quantity := find_basis(values - classes @ (classes.T @ values), 10 * tolerance)).size:
                test = SharedPattern.from_quantity(classes, quantity, units.degrees_of_freedom)
                yield _Candidate(replace(row, association=0.0, p=1.0), test, np.inf)
            return
        candidates = []
        for side in np.unique(units.sides):
            rows = np.flatnonzero(units.sides == side)
            count = len(rows) - len(np.unique(units.centring_groups[rows]))
            basis = find_basis(values[rows], tolerance)[:, : max(int(count / _UNITS_PER_REGRESSOR), 1)]
            if not basis.size or not (side_classes := find_basis(classes[rows], _SCALED_TOLERANCE)).size:
                continue
            row = replace(row, scope=("training side", "test side")[side] if units.sides.any() else "")
            row.association, row.p = measure_association(side_classes, basis, min(count, nuisance.value_count or count))
            max_fit = _MAX_EXACT_FIT if nuisance.kind == "levels" else _MAX_APPROXIMATE_FIT
            test = Attribution.from_regressors(classes, basis, rows, units.mask, units.degrees_of_freedom, max_fit)
            gain = np.linalg.norm(side_classes.T @ values[rows], 2) / np.sqrt(len(rows)) if is_scaled else np.inf
            candidates.append(_Candidate(row, test, float(gain)))
        if len(candidates) > 1:  # Fisher's method, since a variable usually goes with the target on both sides.
            joint_p = float(chdtrc(4, -2 * np.log(candidates[0].row.p * candidates[1].row.p + 1e-300)))
            for row, _, _ in candidates:
                row.p = min(row.p, joint_p) if row.p <= _MAX_JOINED_P else row.p
        elif candidates and units.sides.any():  # A variable of one side cannot transfer by itself.
            candidates[0].row.score = np.nan
        yield from candidates

    def _measure_amplitude_ratio(self, values: Array) -> float:
        """Return the size of the mean response over that of the classes' differences, doubled for their noise."""
        if not self._has_glm:
            return _DEFAULT_AMPLITUDE_RATIO
        differences = np.linalg.norm(self._classes.T @ self._units.reduce(values)) / np.sqrt(len(self._classes))
        return max(2 * float(np.linalg.norm(values.mean(axis=0)) / (differences + 1e-300)), _MIN_AMPLITUDE_RATIO)


def _measure_trial_associations(samples: Samples) -> dict[tuple[str, str], tuple[float, float]]:
    """Test each variable's association over the trials, of which one sample per class and run hides the number."""
    assert samples.events
    table = samples.events.table[is_decoded := samples.events.codes >= 0]
    runs = factorize_columns(*(table[name] for name in ("subject", "chunk", "side") if name in table))
    trials = factorize_columns(runs, table["epoch"])
    rows, averaging = find_first_rows(trials), build_averaging(trials)

    def find_trial_basis(values: Array) -> Array:
        centred = center_by_group((averaging @ values[is_decoded]).T, runs[rows]).T
        return find_basis(centred, _TOLERANCE * np.linalg.norm(centred, axis=0).max() + 1e-9)

    signals, nuisances = collect_nuisances(replace(samples, nuisances=(), events=replace(samples.events, responses=())))
    classes, count = find_trial_basis(signals), len(rows) - runs.max() - 1
    return {
        (item.name, item.kind): measure_association(classes, basis, min(count, item.value_count or count))
        for item in nuisances
        if item.kind not in ("items", "combination") and classes.size and (basis := find_trial_basis(item.values)).size
    }


def _decode_nuisances(evaluation: Evaluation, nuisances: list[Nuisance]) -> list[float]:
    """Return the score of each nuisance in place of the brain. A constant gets NaN."""
    values = [nuisance.values[:, np.ptp(nuisance.values, axis=0) > 1e-9] for nuisance in nuisances]
    scores = np.full(len(values), np.nan)
    if indices := [index for index, part in enumerate(values) if part.size and not evaluation.method.no_decoding]:
        plan = evaluation.plan.drop_permutations()
        scores[indices] = evaluation.decode_arrays([values[index] for index in indices], plan).observed
    return scores.tolist()


def _limit_loss(row: Alternative, max_fraction: float) -> Alternative:
    """Limit the loss of an alternative that can give only ``max_fraction`` of the classes' differences."""
    if max_fraction >= 0.5 or row.loss > 3 * row.loss_error:
        return row
    limit = max_fraction * row.total
    loss = float(np.clip(row.loss, -limit, limit))
    return replace(row, role="negligible", loss=loss, loss_error=min(row.loss_error, limit), inseparable=0.0)

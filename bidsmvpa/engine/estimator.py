"""Any scikit-learn estimator, fitted once per set, fold and target."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any, ClassVar

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from bidsmvpa.engine.model import Batch, DecisionFunction, Model
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.errors import UsageError
from bidsmvpa.records import Array


@dataclass(frozen=True)
class Estimator(Model):
    """Adapts a scikit-learn classifier or regressor to ``Model``."""

    estimator: Any
    supports_regression: ClassVar[bool] = True
    batch_size: ClassVar[int] = 1

    def needs_rebalancing(self, min_class_size: int, feature_count: int) -> bool:
        """Return False, since the estimator is fitted as configured."""
        return False

    def prepare(self, patterns: Patterns) -> DecisionFunction:
        """Gather each set's matrix (samples, features)."""
        matrices = [np.ascontiguousarray(feature_set.stack()[0].T) for feature_set in patterns.iter_sets()]

        def compute_decisions(batch: Batch) -> Array:
            pairs = zip(matrices, cycle(batch.codes))
            return np.stack([np.dstack([self._cross_validate(X, y, batch) for y in codes.T]) for X, codes in pairs])

        return compute_decisions

    def _cross_validate(self, X: Array, codes: Array, batch: Batch) -> Array:
        """Return the decision values (held-out rows, classes or columns) of one set and target."""
        values, width = batch.target.values, batch.target.width
        y = codes if values is None else values[codes, 0] if width == 1 else values[codes]
        outputs = []
        for train, test in batch.iter_splits():
            if values is None and np.ptp(y[train]) == 0:
                outputs.append(np.eye(width)[np.full(len(test), y[train[0]])])
                continue
            try:
                fitted = clone(self.estimator).fit(X[train], y[train])
                outputs.append(_score_classes(fitted, X[test], width) if values is None else fitted.predict(X[test]))
            except (ValueError, TypeError, AttributeError) as error:
                raise UsageError(f"The model {self.estimator!r} failed: {error}") from error
        return np.concatenate(outputs).reshape(-1, width).astype(float)


def _score_classes(classifier: Any, X: Array, class_count: int) -> Array:
    """Return decision values (samples, classes), adjusted wherever their argmax disagrees with ``predict``."""
    predicted = classifier.predict(X).astype(int)
    method = getattr(classifier, "decision_function", None) or getattr(classifier, "predict_proba", None)
    outputs = method(X) if method else np.zeros(0)
    outputs = np.column_stack([np.zeros(len(X)), outputs]) if outputs.shape == (len(X),) else outputs
    values = np.full((len(X), class_count), -np.inf)
    values[:, classifier.classes_] = outputs if outputs.shape == (len(X), len(classifier.classes_)) else 0
    mismatches = np.flatnonzero(values.argmax(axis=1) != predicted)
    maxima = values[mismatches].max(axis=1)
    values[mismatches, predicted[mismatches]] = maxima + 1e-6 * np.maximum(np.abs(maxima), 1)
    return values


def build_estimator(model: Any, params: Mapping[str, Any], regress: bool) -> Estimator:
    """Build the adapter from an estimator or from ``module:Class``. An unset ``random_state`` becomes 0."""
    try:
        estimator = pkgutil.resolve_name(model)() if isinstance(model, str) else clone(model)
        estimator.set_params(**params)
        has_expected_type = is_regressor(estimator) if regress else is_classifier(estimator)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot make a scikit-learn estimator of {model!r}: {error}") from None
    if not has_expected_type:
        raise UsageError(f"{model!r} is not a scikit-learn {'regressor' if regress else 'classifier'}.")
    seeds = [name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None]
    return Estimator(estimator.set_params(**dict.fromkeys(seeds, 0)))

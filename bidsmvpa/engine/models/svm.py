"""The linear SVM of libsvm, one-vs-one, over a precomputed Gram matrix."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bidsmvpa.engine.model import Batch, CostModel, DecisionFunction
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.engine.svm.one_vs_one import predict_one_vs_one
from bidsmvpa.records import TEST, Array


@dataclass(frozen=True)
class Svm(CostModel):
    """scikit-learn's ``SVC(kernel="linear")``."""

    tol: float = 1e-3
    needs_gram: ClassVar[bool] = True

    def is_linear(self, batch: Batch) -> bool:
        """Return whether there is a single margin, and no vote."""
        return batch.target.width == 2 and not batch.rebalance

    def prepare(self, patterns: Patterns) -> DecisionFunction:
        """Compute the Gram matrices, which all folds and targets reuse."""
        grams = patterns.compute_gram()

        def compute_decisions(batch: Batch) -> Array:
            width = batch.target.width if batch.target.width > 2 else 1
            values = np.empty((len(grams), np.count_nonzero(batch.folds == TEST), width, batch.codes.shape[2]))
            params = batch.target.width, float(self.C), float(self.tol)
            predict_one_vs_one(grams, batch.codes, batch.folds, params, values)
            return values

        return compute_decisions


MODEL = Svm

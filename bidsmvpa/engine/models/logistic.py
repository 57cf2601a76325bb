"""Logistic regression, for all targets at once on the data's principal components."""

import numpy as np

from bidsmvpa.engine.model import Batch, CostModel, DecisionFunction
from bidsmvpa.engine.patterns import Patterns, factorize_gram
from bidsmvpa.engine.softmax import fit_softmax
from bidsmvpa.records import TEST, TRAIN, Array


class Logistic(CostModel):
    """scikit-learn's ``LogisticRegression``: multinomial, with an L2 penalty and an unpenalised intercept."""

    def prepare(self, patterns: Patterns) -> DecisionFunction:
        """Rotate each set to its principal components."""
        if patterns.feature_indices.shape[1] > len(patterns.X):
            rows = factorize_gram(patterns.compute_gram())
        else:
            rows = patterns.stack(demean=True)
            rows = np.linalg.eigh(rows @ rows.mT).eigenvectors.mT @ rows

        def compute_decisions(batch: Batch) -> Array:
            fold_count = max(self.batch_size // (len(rows) * batch.codes.shape[2]), 1)  # Folds fill a small batch.
            return np.concatenate([self._predict_folds(rows, folds) for folds in batch.split_folds(fold_count)], axis=1)

        return compute_decisions

    def _predict_folds(self, rows: Array, batch: Batch) -> Array:
        """Fit all folds and targets of ``batch`` together, on components ``rows`` (sets, components, samples)."""
        folds, class_count = batch.folds, batch.target.width
        train = np.flatnonzero((folds == TRAIN).any(axis=0))
        # Centring on the training samples decorrelates the intercept from the weights.
        design = np.concatenate([rows - rows[:, :, train].mean(axis=2, keepdims=True), np.ones_like(rows[:, :1])], 1)
        codes = np.where(folds[:, None, train] == TRAIN, batch.codes[:, None, train].mT, -1)
        codes = np.broadcast_to(codes, (len(rows), *codes.shape[1:]))  # Shape (sets, folds, targets, samples).
        # For two classes scikit-learn fits one weight vector, which equals a softmax with twice the penalty.
        penalty = (2 if class_count == 2 else 1) / self.C
        weights = fit_softmax(design.take(train, 2), codes.reshape(len(rows), -1, len(train)), class_count, penalty)
        values = []
        for fold, fold_weights, fold_codes in zip(folds, np.split(weights, len(folds), axis=1), codes.swapaxes(0, 1)):
            logits = np.insert(fold_weights @ design[:, None, :, fold == TEST], class_count - 1, 0, axis=2)
            is_present = (fold_codes[:, :, None] == np.arange(class_count)[:, None]).any(axis=3, keepdims=True)
            values.append(np.where(is_present, logits, -np.inf))
        return np.ascontiguousarray(np.concatenate(values, axis=3).swapaxes(1, 3))


MODEL = Logistic

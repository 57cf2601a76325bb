"""The nearest class mean by Pearson's r."""

from dataclasses import dataclass

import numpy as np

from bidsmvpa.engine.model import Batch, DecisionFunction, Model
from bidsmvpa.engine.patterns import Patterns, accumulate_gram, factorize_gram
from bidsmvpa.errors import DataError
from bidsmvpa.records import Array


@dataclass(frozen=True)
class Correlation(Model):
    """Predicts the class whose mean training pattern correlates most with the sample."""

    def prepare(self, patterns: Patterns) -> DecisionFunction:
        """Centre each sample over its set's features."""
        if len(patterns.feature_indices) == 1 and patterns.sizes[0] < 2:
            raise DataError("The correlation model needs two features or more. Choose another --model.")
        means = np.sum([tile.sum(axis=1) for tile in patterns.iter_tiles()], axis=0) / patterns.sizes[:, None]
        is_used = patterns.feature_indices[:, :, None] >= 0  # Only several sets have padding, and they form one tile.
        tiles = ((tile - means[:, None]) * is_used[:, : tile.shape[1]] for tile in patterns.iter_tiles())
        is_wide = patterns.feature_indices.shape[1] > 2 * len(patterns.X)
        rows = factorize_gram(accumulate_gram(tiles)) if is_wide else np.concatenate(list(tiles), axis=1)

        def compute_decisions(batch: Batch) -> Array:
            values = []
            for train, test in batch.iter_splits():
                sums = rows[:, :, train] @ batch.compute_indicators(train).reshape(len(batch.codes), len(train), -1)
                norms = np.sqrt(np.einsum("sfk,sfk->sk", sums, sums))[:, None]
                similarities = np.where(norms, rows[:, :, test].mT @ sums / np.where(norms, norms, 1), -np.inf)
                values.append(similarities.reshape(len(rows), len(test), batch.target.width, -1))
            return np.concatenate(values, axis=1)

        return compute_decisions


MODEL = Correlation

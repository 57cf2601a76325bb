"""Class imbalance, for models without held-out thresholds: a vote of balanced subsamples."""

from dataclasses import replace

import numpy as np

from bidsmvpa.engine.model import Batch, DecisionFunction, Model
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.records import TRAIN, Array


def prepare_balanced(model: Model, patterns: Patterns) -> DecisionFunction:
    """Return the model's decision function, corrected for class imbalance if ``batch.rebalance`` is set."""
    decide = model.prepare(patterns)

    def compute_decisions(batch: Batch) -> Array:
        values = decide(batch)
        return np.diff(values, axis=2) if batch.target.classes and values.shape[2] == 2 else values

    def compute_balanced_decisions(batch: Batch) -> Array:
        if model.handles_imbalance or not batch.rebalance:
            return compute_decisions(batch)
        return np.concatenate([_combine_votes(compute_decisions, fold) for fold in batch.split_folds()], axis=1)

    return compute_balanced_decisions


def _combine_votes(decide: DecisionFunction, batch: Batch) -> Array:
    """Fit one fold's balanced subsamples as additional targets, and combine their decision values."""
    train = np.flatnonzero(batch.folds[0] == TRAIN)
    masks, voter_counts = _select_subsamples(batch.codes[:, train], batch.target.width)
    codes = np.tile(batch.codes, len(masks))
    codes[:, train] = np.where(np.concatenate(masks, axis=2), codes[:, train], -1)
    values = np.stack(np.split(decide(replace(batch, codes=codes)), len(masks), axis=3))
    voters = np.arange(len(values)).reshape(-1, 1, 1, 1, 1)
    is_active = voters < voter_counts[:, :, None]
    if values.shape[3] == 1:  # The median of an odd number of margins has the sign of their majority.
        ranked = np.sort(np.where(is_active, values, np.inf), axis=0)
        return np.take_along_axis(ranked, np.broadcast_to(voter_counts[:, :, None] // 2, ranked[:1].shape), axis=0)[0]
    # Classes are ranked by their votes, then by their earliest voter, then by their decision values.
    votes = (values.argmax(axis=3, keepdims=True) == np.arange(values.shape[3])[:, None]) * (1 + 0.25 / 2.0**voters)
    return ((votes + 1e-4 * np.arctan(values)) * is_active).sum(axis=0)


def _select_subsamples(codes: Array, class_count: int) -> tuple[list[Array], Array]:
    """Return each voter's sample mask, and each target's number of voters."""
    cumulative_counts = np.cumsum(codes[:, :, None] == np.arange(class_count)[:, None], axis=1)
    ranks = np.take_along_axis(cumulative_counts, codes[:, :, None], axis=2)[:, :, 0]
    class_sizes = cumulative_counts[:, -1]
    min_size = np.where(class_sizes, class_sizes, codes.shape[1]).min(axis=1, keepdims=True)
    sizes = np.take_along_axis(class_sizes, codes, axis=1)
    ratio = class_sizes.max(axis=1, keepdims=True) / min_size
    counts = np.where(ratio < 1.15, 1, np.where(ratio <= 3, 3, 5))  # Enough voters to use nearly every sample.
    # Systematic sampling within each class preserves each run's proportion.
    phases = ((2 * (voter % counts) + 1) * sizes // (2 * counts) for voter in range(counts.max()))
    masks = [(ranks * min_size + phase) // sizes > ((ranks - 1) * min_size + phase) // sizes for phase in phases]
    return masks, counts

"""Apply a run's GLM operator to its BOLD series tile by tile, so that the whole series is never in memory."""

from typing import NamedTuple

import numpy as np

from bidsmvpa.io.images.series import Series
from bidsmvpa.io.images.spaces import Volume
from bidsmvpa.records import Array, Operator

_BLOCK_COLUMNS = 8192


class Extraction(NamedTuple):
    """What is kept of one run."""

    samples: Array  # (samples, features), in units of `scale`.
    usable: Array  # Whether each feature is finite and not constant.
    probe: Array  # (volumes, `probed` features).
    mean: Array  # A mean volume, as the figures' background. Empty for surfaces.
    scale: Array  # Each feature's residual SD.
    noise: Array  # (residual rows, `whitened` features), in units of `scale`.
    series: Array  # (volumes, `series_features`).


class ExtractionRequest(NamedTuple):
    """The features of which more than the samples is kept, as sorted indices into the features that are read."""

    probed: Array  # Their time series, for the checks.
    whitened: Array = np.zeros(0, int)  # Their residuals.
    residual_weights: Array = np.zeros((0, 0))  # (residual rows, volumes).
    series_features: Array = np.zeros(0, int)  # Their time series, for other GLMs.


class _GlmAccumulator:
    """Accumulates ``operator.weights @ Y`` and the residual variance over tiles of ``Y``."""

    def __init__(self, operator: Operator, feature_count: int) -> None:
        self.basis = operator.basis
        coordinates = operator.weights @ self.basis
        # LSA's weights lie in the span of the design's basis, so one product gives both samples and residuals.
        self.mixing = coordinates if np.allclose(coordinates @ self.basis.T, operator.weights, atol=1e-9) else None
        rows = [self.basis.T] if self.mixing is not None else [self.basis.T, operator.weights]
        self.matrix = np.vstack(rows).astype(np.float32)
        self.products = np.zeros((len(self.matrix), feature_count), np.float32)
        self.squares = np.zeros(feature_count)
        self.offsets = np.zeros(feature_count)  # Subtracted from `Y`, to keep float32 accurate.

    def add_tile(self, volumes: slice, columns: slice, values: Array) -> None:
        if volumes.start == 0:
            self.offsets[columns] = values[-1]
        for start in range(0, values.shape[1], _BLOCK_COLUMNS):
            block = values[:, start : start + _BLOCK_COLUMNS]
            block_columns = slice(columns.start + start, columns.start + start + block.shape[1])
            block = self.subtract_offsets(block, block_columns)
            self.products[:, block_columns] += self.matrix[:, volumes] @ block
            self.squares[block_columns] += np.einsum("tv,tv->v", block, block)

    def subtract_offsets(self, values: Array, columns: slice | Array) -> Array:
        return (values - self.offsets[columns].astype(values.dtype)).astype(np.float32, copy=False)

    def compute_samples(self) -> tuple[Array, Array, Array]:
        """Return the ``samples``, ``usable`` and ``scale`` of an ``Extraction``."""
        volume_count, rank = self.basis.shape
        is_usable = np.isfinite(self.squares) & (self.squares > 0)
        self.products[:, ~is_usable] = 0
        self.squares[~is_usable] = 1
        fitted = self.products[:rank]
        residual = np.maximum(self.squares - np.einsum("kv,kv->v", fitted, fitted), 1e-5 * self.squares)
        samples = self.products[rank:] if self.mixing is None else self.mixing.astype(np.float32) @ fitted
        scale = np.sqrt(residual / (volume_count - rank)).astype(np.float32)
        return np.divide(samples, scale, out=samples), is_usable, scale


def extract_run(
    run: Series, operator: Operator, features: Array, request: ExtractionRequest, fwhm: float
) -> Extraction:
    """Read the sorted ``features`` of ``run`` once, smoothed by ``fwhm`` mm."""
    probed, whitened, residual_weights, series_features = request
    accumulator = _GlmAccumulator(operator, len(features))
    probe, series = (np.zeros((run.count, len(indices)), np.float32) for indices in (probed, series_features))
    noise = np.zeros((len(residual_weights), len(whitened)), np.float32)
    mean = np.zeros(run.space.size if isinstance(run.space, Volume) else 0, np.float32)
    for volumes, columns, values in run.iter_tiles(features, fwhm, mean):
        for destination, indices in ((probe, probed), (series, series_features)):
            in_tile = slice(*np.searchsorted(indices, [columns.start, columns.stop]))
            destination[volumes, in_tile] = values[:, indices[in_tile] - columns.start]
        in_tile = slice(*np.searchsorted(whitened, [columns.start, columns.stop]))
        with np.errstate(invalid="ignore", over="ignore"):
            accumulator.add_tile(volumes, columns, values)
            if in_tile.stop > in_tile.start:
                centred = accumulator.subtract_offsets(values[:, whitened[in_tile] - columns.start], whitened[in_tile])
                noise[:, in_tile] += residual_weights[:, volumes].astype(np.float32) @ centred
    samples, is_usable, scale = accumulator.compute_samples()
    probe[:, ~is_usable[probed]] = 0
    noise[:, ~is_usable[whitened]] = 0
    return Extraction(samples, is_usable, probe, mean, scale, np.divide(noise, scale[whitened], out=noise), series)

"""Ridge regression, on numbers or on class indicators."""

from dataclasses import dataclass
from typing import ClassVar

from bidsmvpa.engine.ridge.least_squares import LeastSquares
from bidsmvpa.records import Array


@dataclass(frozen=True)
class Ridge(LeastSquares):
    """scikit-learn's ``RidgeClassifier`` and ``Ridge``.

    ``alpha`` defaults to 1. The alternative, ``penalty``, is in units of the centred samples' mean squared norm.
    """

    alpha: float | None = None
    penalty: float | None = None
    supports_regression: ClassVar[bool] = True

    def normalize_decisions(self, decisions: Array) -> Array:
        """Rescale the decision values to scikit-learn's class coding of -1 and 1."""
        return super().normalize_decisions(2 * decisions) + 2 / max(decisions.shape[2], 2) - 1


MODEL = Ridge

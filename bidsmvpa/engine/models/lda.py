"""Linear discriminant analysis with a ridge penalty."""

from dataclasses import dataclass
from typing import ClassVar

from bidsmvpa.engine.ridge.least_squares import LeastSquares


@dataclass(frozen=True)
class Lda(LeastSquares):
    """LDA with equal priors, and ``alpha`` added to the diagonal of the within-class scatter.

    By default, ``alpha`` is ``penalty`` times the mean squared norm of the centred samples.
    """

    penalty: float = 0.2
    alpha: float | None = None
    use_lda: ClassVar[bool] = True

    def needs_rebalancing(self, min_class_size: int, feature_count: int) -> bool:
        """Return whether the smallest class is too small for its in-sample mean to be nearly unbiased."""
        return min_class_size < max(10 * feature_count, 2000)


MODEL = Lda

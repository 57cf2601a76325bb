"""Does the model predict the same class for every sample?"""

import numpy as np

from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding

_MESSAGE = (
    "The model predicted one class for every sample, so the score says nothing about the data. Its penalty is "
    "probably too strong for their scale: rescale them, tune it with a list of values, or use lda, which adapts."
)


def check(evaluation: Evaluation) -> list[Finding]:
    """Warn of each target region in which a classifier predicts a single class."""
    if evaluation.plan.target.values is not None:
        return []
    constant = (name for name, index in evaluation.target_indices.items() if not np.ptp(evaluation.predictions[index]))
    return [Finding("degenerate", "warn", _MESSAGE, name) for name in constant]

"""Could the labels be permuted as the design demands?"""

from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding


def check(evaluation: Evaluation) -> list[Finding]:
    """Warn if no permutation scheme is valid for the design."""
    caveat = evaluation.plan.permutations.caveat
    return [Finding("exchangeability", "warn", caveat)] if caveat else []

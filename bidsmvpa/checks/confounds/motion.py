"""Did the head move so much in any run that its estimates are mostly artefact?"""

from bidsmvpa.checks.rules import Requirement
from bidsmvpa.errors import format_list
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding
from bidsmvpa.records.runs import HIGH_MOTION_MM

_NO_MOTION = "This needs a confounds file with head motion."
REQUIREMENTS = (Requirement(lambda evaluation: evaluation.samples.metadata.high_motion, _NO_MOTION),)
_MAX_FRACTION = 0.2


def check(evaluation: Evaluation) -> list[Finding]:
    """Warn if over ``_MAX_FRACTION`` of a run's uncensored volumes moved by more than ``HIGH_MOTION_MM``."""
    fractions = evaluation.samples.metadata.high_motion
    worst = max(fractions.values())
    if runs := [name for name, fraction in fractions.items() if fraction > _MAX_FRACTION]:
        message = (
            f"In {format_list(runs)}, up to {worst:.0%} of the volumes moved by over {HIGH_MOTION_MM:g} mm. That adds "
            f"noise which regression does not remove. Pass --censor {HIGH_MOTION_MM:g}, or --exclude "
            f"{' '.join(runs[:12])}. Set such a rule for the whole study, and not by the score."
        )
    else:
        message = f"At most {worst:.0%} of any run's uncensored volumes moved by over {HIGH_MOTION_MM:g} mm."
    return [Finding("motion", "warn" if runs else "pass", message, estimate=worst, margin=_MAX_FRACTION)]

"""The checks. Each module asks one question of an evaluation, and may list its ``REQUIREMENTS``."""

from collections.abc import Iterable
from importlib import import_module

from bidsmvpa.checks.rules import find_unmet_reason
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding

# Maps a module to its subpackage, in the order of checks.tsv.
CHECKS = {
    "spacing": "design",
    "balance": "design",
    "random_runs": "design",
    "design_noise": "design",
    "equidistance": "design",
    "item_order": "design",
    "control_roi": "confounds",
    "nuisance": "alternatives",  # Also gives `order` and `neighbours`.
    "amplitude": "scores",
    "motion": "confounds",
    "timing": "design",
    "prestimulus": "confounds",
    "control_times": "confounds",
    "time_overlap": "confounds",
    "robustness": "scores",
    "below_chance": "scores",
    "exchangeability": "design",
    "coverage": "confounds",
    "degenerate": "scores",
}
_WITHOUT_DECODING: tuple[str, ...] = ("equidistance", "item_order", "control_roi", "prestimulus", "control_times")
_WITHOUT_DECODING += ("time_overlap", "nuisance", "motion", "timing", "coverage")


def run_checks(evaluation: Evaluation, names: Iterable[str] = CHECKS) -> list[Finding]:
    """Run the checks ``names``. One whose requirements are not met gives a ``not_run`` finding."""
    findings: list[Finding] = []
    for name in (name for name in names if name in _WITHOUT_DECODING or not evaluation.method.no_decoding):
        module = import_module(f"{__name__}.{CHECKS[name]}.{name}")
        reason = find_unmet_reason(getattr(module, "REQUIREMENTS", ()), evaluation)
        findings += [Finding(name, "not_run", reason)] if reason else module.check(evaluation)
    return findings

"""From what each alternative takes of an effect to a status and a message, for a participant or for the group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from bidsmvpa.checks.rules import Z_95
from bidsmvpa.errors import format_list
from bidsmvpa.inference.pvalues import ALPHA
from bidsmvpa.records import Finding

CHECK_NAMES = ("order", "nuisance", "neighbours")
_SEVERITY = ("pass", "inconclusive", "warn", "fail")
_COLUMN_KINDS = ("levels", "line", "spline", "items", "combination")
_FAIL_FRACTION, _WARN_FRACTION = 1 / 2, 1 / 3  # Of the effect.
_CLEAR_P, _POSSIBLE_P = 0.01, 0.1  # Of the association with the target, corrected over the alternatives.
_UNCORRECTED_P = 0.03  # Enough, if the association or the loss is large.
_MIN_FAMILY_SIZE = 3
_CLEAR_Z, _POSSIBLE_Z = 2.6, 1.5  # Of a loss.
_STRONG_ASSOCIATION, _WEAK_ASSOCIATION = 0.2, 0.02  # As R-squared. With two classes, accuracies of 0.72 and 0.57.
_Z_INTERVAL = 1.96
_NEAR_TOTAL_ASSOCIATION = 0.6
_MAX_DESCRIBED = 3
_MAX_DESCRIBED_WIDTH = 4  # Of an interval. A wider one says nothing.
_BALANCE = (
    "Balance it in a new study, or keep {} with --where, --train or --test. If it is derived, add it as a column first."
)
_REMEDIES = {
    "levels": _BALANCE.format("one of its values"),
    **dict.fromkeys(("line", "spline"), _BALANCE.format("a narrow range of its values")),
    "items": "Hold its values out too, with --item or, for a label per participant, --family.",
    "combination": "Add that difference or sum as a column, and name it with --nuisance.",
    "time": "No permutation test can tell the time from the classes. Give each run its own order.",
    "duration": "The GLM cannot know how long a response lasts. Make the durations equal between classes.",
    "gaps": "A response that is early or late leaks across gaps. Make the gaps independent of the class.",
    "events": "A response that is early or late leaks into its neighbours. Make these events independent of the class.",
    "motion": "Use --confounds motion24 and --censor, and report it.",
    "confound": "Regress it out, by naming it beside motion in --confounds.",
    "phase": "Decode those events as a comparison, and in a new study vary and lengthen the gap to them.",
}


@dataclass
class Alternative:
    """One alternative explanation of one region's effect: a row of ``nuisance.tsv``."""

    region: str | None  # None if there are no images.
    check: str
    nuisance: str
    kind: str
    role: str  # See `Nuisance.role`.
    scope: str = ""  # The side of a cross-classification that was tested.
    score: float = math.nan
    association: float = math.nan
    p: float = math.nan
    effect: float = math.nan  # The cross-run statistic, in whose units the next four are.
    effect_error: float = math.nan
    loss: float = math.nan
    loss_error: float = math.nan
    inseparable: float = 0.0

    @property
    def total(self) -> float:
        """The effect to explain. The score says that there is one, so it is at least its own standard error."""
        return max(self.effect, self.effect_error, 1e-300)

    @property
    def retained(self) -> tuple[float, float, float]:
        """The fraction of the effect that survives, and the bounds of its 95% interval."""
        estimate, half_width = 1 - self.loss / self.total, _Z_INTERVAL * self.loss_error / self.total
        if self.inseparable <= 0:
            return estimate, estimate - half_width, estimate + half_width
        lowest = 1 - self.inseparable / self.total
        return min(estimate, lowest), min(estimate - half_width, lowest), estimate + half_width

    @property
    def has_association_test(self) -> bool:
        """Whether an association with the target is suspicious in itself. Items are associated by design."""
        return self.role in ("named", "recorded", "modelled") and self.kind not in ("items", "phase")

    @property
    def label(self) -> str:
        """The name as the subject of a sentence."""
        is_column = self.kind in _COLUMN_KINDS or self.nuisance.endswith(" of the other events")
        name = f"the column {self.nuisance}" if is_column else self.nuisance
        return f"{name[0].upper()}{name[1:]}{f' ({self.scope})' if self.scope else ''}"

    def classify(self, has_effect: bool, family_size: int) -> str:
        """Return the status. A clear association with the target must be refuted, and any other must be proven."""
        fraction, error = self.loss / self.total, self.loss_error / self.total
        is_associated, is_possible = self._classify_association(family_size)
        is_evident = fraction >= _CLEAR_Z * error or self.kind == "phase"
        is_suggested = fraction >= _POSSIBLE_Z * error
        if self.kind == "combination":  # Two true effects can share a pattern too, so this never fails.
            return "warn" if has_effect and is_evident and fraction >= _WARN_FRACTION else "pass"
        if not has_effect:
            is_strong = is_associated and self.association >= _STRONG_ASSOCIATION
            if is_strong and self.region is None and self.role == "named":  # Before scanning.
                return "fail"
            is_suspected = is_possible and self.association >= _WEAK_ASSOCIATION
            if (is_associated and is_suspected) or (is_evident and fraction >= _FAIL_FRACTION):
                return "warn"
            return "inconclusive" if is_suspected or (is_suggested and fraction >= _FAIL_FRACTION) else "pass"
        retained = self.retained[0]
        if is_evident and fraction >= _FAIL_FRACTION:
            return "fail"
        if is_associated and self.role != "modelled" and retained <= max(1 - _FAIL_FRACTION, Z_95 * error):
            return "fail" if self.role == "named" else "warn"
        is_named_item = self.kind == "items" and self.role == "named" and self.association > 0.9
        if (is_evident and fraction >= _WARN_FRACTION) or (is_associated and self.role == "modelled") or is_named_item:
            return "warn"
        is_nested = self.kind in ("items", "phase") or self.inseparable >= _FAIL_FRACTION * self.total
        is_open = is_possible or is_suggested or (is_nested and self.role in ("named", "recorded"))
        return "inconclusive" if is_open and retained - Z_95 * error < 1 - _FAIL_FRACTION else "pass"

    def _classify_association(self, family_size: int) -> tuple[bool, bool]:
        """Return whether the association with the target is clear, and whether it is possible."""
        if not self.has_association_test:
            return False, False
        corrected_p, is_named = self.p * max(family_size, _MIN_FAMILY_SIZE), self.role == "named"
        is_large = self.p <= _UNCORRECTED_P and self.association >= _NEAR_TOTAL_ASSOCIATION
        is_costly = self.p <= _UNCORRECTED_P and self.loss >= _FAIL_FRACTION * self.total
        is_notable = is_named and self.p <= ALPHA and self.association >= _STRONG_ASSOCIATION / 2
        is_possible = corrected_p <= _POSSIBLE_P or is_large or is_costly or is_notable
        return corrected_p <= _CLEAR_P or (is_large and is_named), is_possible and self.role != "modelled"

    def describe(self, has_effect: bool) -> str:
        """Return a sentence with the score of the alternative alone, and with what it leaves of the effect."""
        start = self.label if math.isnan(self.score) else f"{self.label} alone scores {self.score:z.2f}, and"
        if self.kind == "combination":
            start = f"{self.label} shares the target's pattern, so their difference or sum may be what is coded. That"
        if self.role == "modelled":
            return f"{start} goes with the target. The GLM removes only its linear part."
        if not has_effect:
            return f"{start} could give an effect where the classes have none."
        estimate, low, high = self.retained
        if self.inseparable >= _FAIL_FRACTION * self.total > self.loss or high - low > _MAX_DESCRIBED_WIDTH:
            return f"{start} cannot be told from the target."
        return f"{start} leaves {estimate:z.0%} of the effect (95% interval {low:z.0%} to {high:z.0%})."

    def to_row(self, has_effect: bool, status: str) -> dict[str, Any]:
        """Return the stored columns. Without an effect, there is nothing to retain."""
        retained = self.retained if has_effect else (math.nan,) * 3
        columns = dict(zip(("retained", "retained_low", "retained_high"), retained))
        return {**vars(self), "modelled": self.role == "modelled", **columns, "status": status}


def make_findings(alternatives: Sequence[Alternative], has_effect: bool) -> list[Finding]:
    """Return a finding for each check among one region's ``alternatives``."""
    families = ([row for row in alternatives if row.check == name] for name in CHECK_NAMES)
    return [_make_finding(family, has_effect) for family in families if family]


def _make_finding(alternatives: Sequence[Alternative], has_effect: bool) -> Finding:
    family_size = len({row.nuisance for row in alternatives if row.has_association_test})
    statuses = [row.classify(has_effect, family_size) for row in alternatives]
    status = max(statuses, key=_SEVERITY.index)
    raised: dict[str, Alternative] = {}  # Each column once, in the form that leaves least of the effect.
    for row in sorted(compress(alternatives, map(status.__eq__, statuses)), key=lambda row: row.retained[0]):
        raised.setdefault(row.nuisance, row)
    worst, *_ = described = list(raised.values())[:_MAX_DESCRIBED]
    sentences = [_describe_pass(alternatives, has_effect)]
    if status != "pass":
        sentences = [row.describe(has_effect) for row in described]
        if others := list(raised)[_MAX_DESCRIBED:]:
            sentences.append(f"See also {format_list(others)} in nuisance.tsv.")
        if status == "inconclusive":
            sentences.append("There are too few data to rule that out.")
        sentences += dict.fromkeys(_REMEDIES[row.kind] for row in described)
    tested = [row for row, outcome in zip(alternatives, statuses) if row.role != "restating" or outcome != "pass"]
    if restating := sorted({row.nuisance for row in alternatives} - {row.nuisance for row in tested}):
        sentences.append(f"These columns restate the target, and are no alternative: {format_list(restating)}.")
    best_score = max((row.score for row in tested if not math.isnan(row.score)), default=math.nan)
    numbers = (best_score, worst.retained[1] if has_effect else math.nan, 1 - _FAIL_FRACTION)
    rows = [row.to_row(has_effect, outcome) for row, outcome in zip(alternatives, statuses)]
    return Finding(worst.check, status, " ".join(sentences), worst.region, *numbers, rows=rows, table="nuisance")


def _describe_pass(alternatives: Sequence[Alternative], has_effect: bool) -> str:
    ordered = sorted(alternatives, key=lambda row: row.kind == "events")
    names = format_list(dict.fromkeys(row.nuisance for row in ordered if row.role != "restating"), 8)
    if not names:
        return "Nothing else was recorded."
    if not has_effect:
        return f"Checked: {names}. Nothing there goes with the target strongly enough to give an effect."
    if all(row.retained[1] >= 1 - _FAIL_FRACTION for row in alternatives if row.role != "restating"):
        return f"Most of the effect survives {names}."
    return f"Checked: {names}. Each leaves most of the effect, or goes with the target only by chance."

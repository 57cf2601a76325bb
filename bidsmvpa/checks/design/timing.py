"""Do the onsets fit the BOLD?"""

import numpy as np
from scipy.special import stdtr

from bidsmvpa.checks.rules import IS_DECODING, Requirement
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Finding
from bidsmvpa.samples.glm.regressors import ONSET_SHIFTS

_NO_BOLD = "This needs one participant's BOLD series, and decoded events."
REQUIREMENTS = (IS_DECODING, Requirement(lambda evaluation: evaluation.samples.timing is not None, _NO_BOLD))
_MIN_SHIFT = 3.0  # In seconds.
_ALPHA = 0.005
_MIN_RATIO = 1.1
_MIN_UNTESTED_RATIO = 1.5
_ZERO_INDEX = int(np.flatnonzero(ONSET_SHIFTS == 0)[0])


def check(evaluation: Evaluation) -> list[Finding]:
    """Warn if shifting all onsets by ``_MIN_SHIFT`` or more explains clearly more of the BOLD's variance."""
    timing = evaluation.samples.timing
    assert timing is not None
    fits = timing.to_numpy()  # Shape (runs, shifts).
    best = int(fits.mean(axis=0).argmax())
    shift = ONSET_SHIFTS[best]
    ratio = fits[:, best].mean() / max(fits[:, _ZERO_INDEX].mean(), 1e-12)
    estimate = float(timing.columns[best])
    if abs(shift) < _MIN_SHIFT:
        shifts = f"{_MIN_SHIFT:g} to {ONSET_SHIFTS.max():g} s"
        status, message = "pass", f"No shift of {shifts} fits the BOLD clearly better than the onsets as they are."
    elif _is_clear(ratio, fits[:, best] - fits[:, _ZERO_INDEX]):
        status = "warn"
        message = (
            f"The BOLD fits the events {ratio - 1:.0%} better with onsets {abs(shift):g} s "
            f"{'earlier' if shift < 0 else 'later'}. Wrong timing lowers the score, and can give one trial's response "
            "to the next. Check whether volumes were discarded or the trigger was late. If so, pass "
            f"--onset-shift={estimate:g}; do not choose it by the score."
        )
    else:
        status = "info"
        message = "The onsets cannot be confirmed. A shift fits the BOLD better, but not clearly so from run to run."
    return [Finding("timing", status, message, estimate=estimate, margin=_MIN_SHIFT)]


def _is_clear(ratio: float, gains: Array) -> bool:
    """Run a t-test on the runs' ``gains`` in fit. One or two runs need a larger ``ratio`` instead."""
    if len(gains) <= 2:
        return ratio > _MIN_UNTESTED_RATIO
    t = gains.mean() / max(gains.std(ddof=1), 1e-12) * len(gains) ** 0.5
    return ratio > _MIN_RATIO and stdtr(len(gains) - 1, -t) < _ALPHA

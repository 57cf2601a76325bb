"""How well the other trials' responses predict a trial's target, at times when it has no response of its own."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bidsmvpa.inference.attribution import find_basis, measure_association
from bidsmvpa.records import Array, Events, Target, factorize_columns, find_first_rows
from bidsmvpa.samples.events.nuisances import encode_other_rows, parse_cells

BOLD_RISE_SECONDS = 2.0  # From an event's onset until its response shows.
BOLD_FALL_SECONDS = 10.0  # From its end until the response has faded.
_PEAK_SECONDS = 5.0
_BIN_SECONDS = 2.0  # The times within one such bin share a test.
_TOLERANCE = 0.01  # Of the largest column's norm.


def measure_overlap(events: Events, target: Target, times: Array, is_one_sided: bool) -> Iterator[dict[str, float]]:
    """Yield a row for each of ``times`` outside a typical trial's response: a test trial's if ``is_one_sided``.

    The phases of a trial are no neighbours here. The check ``neighbours`` measures their patterns.
    """
    table, is_decoded = events.table, events.codes >= 0
    runs = factorize_columns(*(table[name] for name in ("subject", "chunk") if name in table))
    onsets = table["onset"].to_numpy(float)
    ends = onsets + table["duration"].to_numpy(float)
    rows = np.flatnonzero(is_decoded & ((table["side"] == "test").to_numpy() if is_one_sided else True))
    rows = rows[np.argsort(onsets[rows], kind="stable")]
    trials = np.full(len(table), -1)
    trials[rows] = factorize_columns(runs[rows], table["unit"].iloc[rows], table["epoch"].iloc[rows])
    first_rows = rows[find_first_rows(trials[rows])]
    trial_ends = pd.Series(ends[rows]).groupby(trials[rows]).max().to_numpy()
    response_end = np.median(trial_ends - onsets[first_rows]) + BOLD_FALL_SECONDS
    times = times[(times < BOLD_RISE_SECONDS) | (times > response_end)]
    features, classes = _encode_events(events, target), _find_centred_basis(target.to_columns(events.codes[first_rows]))
    pairs = [(np.flatnonzero(runs[first_rows] == run), np.flatnonzero(runs == run)) for run in np.unique(runs)]
    bins = times // _BIN_SECONDS
    for indices in (bins == value for value in np.unique(bins)):
        responses = np.zeros((len(first_rows), features.shape[1]))
        for trial_indices, others in pairs:
            moments = onsets[first_rows[trial_indices], None] + times[indices].mean()
            rise = (moments - onsets[others] - BOLD_RISE_SECONDS) / (_PEAK_SECONDS - BOLD_RISE_SECONDS)
            fall = (ends[others] + BOLD_FALL_SECONDS - moments) / (BOLD_FALL_SECONDS - _PEAK_SECONDS)
            is_other = trials[first_rows[trial_indices], None] != trials[others]
            responses[trial_indices] = np.minimum(rise, fall).clip(0, 1) * is_other @ features[others]
        basis = _find_centred_basis(responses)
        has_test = basis.size and classes.size
        association, p = measure_association(classes, basis, len(first_rows) - 1) if has_test else (0.0, 1.0)
        yield from ({"time": time, "association": association, "p": p} for time in times[indices].tolist())


def _encode_events(events: Events, target: Target) -> Array:
    """Return (events, columns): the centred target of the decoded events, and the value of the others."""
    table, is_decoded = events.table, events.codes >= 0
    columns = target.to_columns(events.codes[is_decoded])
    parts = [(is_decoded, (columns - columns.mean(axis=0)) / (columns.std(axis=0).max() or 1))]
    is_other = ~is_decoded & (table["is_phase"].ne(True).to_numpy() if "is_phase" in table else True)
    if is_other.any() and "original" in table:
        parts.append((is_other, encode_other_rows(*parse_cells(table["original"].to_numpy(object)[is_other]))))
    features = [np.zeros((len(table), values.shape[1])) for _, values in parts]
    for padded, (mask, values) in zip(features, parts):
        padded[mask] = values
    return np.hstack(features)


def _find_centred_basis(values: Array) -> Array:
    centred = values - values.mean(axis=0)
    return find_basis(centred, _TOLERANCE * np.linalg.norm(centred, axis=0).max() + 1e-9 * np.abs(values).max())

"""The design of a forward model: every volume is a sample, and stimuli become features."""

from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from bidsmvpa.errors import DataError, UsageError, format_hint, format_list
from bidsmvpa.io.tables.conditions import find_file_without, match_rows
from bidsmvpa.options import TrialOptions
from bidsmvpa.records import MISSING, Array, Operator, Run
from bidsmvpa.records.cells import parse_numbers
from bidsmvpa.samples.design import Design
from bidsmvpa.samples.events.labels import concatenate_events, get_entity_columns, normalise_cells
from bidsmvpa.samples.glm.censoring import has_enough_volumes
from bidsmvpa.samples.glm.estimators import RunModel, compute_weights


def build_forward_design(runs: Sequence[Run], trials: TrialOptions) -> Design:
    """Build the design for ``--encode``, in which each run's operator removes only its drift and confounds."""
    dropped: Counter[str] = Counter()
    rows = normalise_cells(concatenate_events(runs, trials.onset_shift, dropped))
    is_selected = match_rows(rows, trials.where, "--where")
    dropped["events that --where leaves out"] += int((~is_selected).sum())
    run_rows = dict(list(rows[is_selected].groupby("chunk")))
    dropped["runs with no event"] += sum(run.chunk not in run_rows for run in runs)
    dropped["runs that censoring left too few volumes"] += sum(not has_enough_volumes(run) for run in runs)
    runs = [run for run in runs if run.chunk in run_rows and has_enough_volumes(run)]
    trs = np.concatenate([np.diff(run.times) for run in runs] or [np.zeros(1)])
    if not runs or np.ptp(trs) > 1e-3:
        raise DataError(f"--encode needs runs with events and one TR, but the TRs span {min(trs):g} to {max(trs):g} s.")
    dropped["censored volumes"] += sum(len(run.confounds.censored) for run in runs)
    stimuli = _build_stimuli(runs, run_rows, trials)
    no_events = rows[:0].assign(kind="")
    models = tuple(RunModel(run, no_events, no_events) for run in runs)
    tables: list[pd.DataFrame] = []
    operators = []
    for run, model in zip(runs, models):
        sample_rows = sum(map(len, tables)) + np.arange(len(run.times))
        operators.append(Operator(compute_weights(model, "series"), model.nuisance, run.times, sample_rows))
        columns = {"chunk": run.chunk, "onset": run.times, "duration": trs[0], "label": MISSING}
        tables.append(pd.DataFrame(get_entity_columns(run) | columns))
    table = pd.concat(tables, ignore_index=True)
    return Design(table, models, tuple(operators), "series", "volume", (), +dropped, stimuli=stimuli)


def _build_stimuli(runs: Sequence[Run], run_rows: dict[str, pd.DataFrame], trials: TrialOptions) -> pd.DataFrame:
    """Return (volumes, features) from the channels and the events columns that ``--encode`` names."""
    rows = pd.concat(run_rows.values())
    available = [*runs[0].channels, *(name.removeprefix("events.") for name in rows if name.startswith("events."))]
    features: dict[str, list[Array]] = {}
    for pattern in trials.encode:
        names = [name for name in dict.fromkeys(available) if fnmatchcase(name, pattern)]
        if not names:
            raise UsageError(
                f"--encode {pattern} is no column of {runs[0].events_path} and no _stim.tsv.gz channel. "
                f"Choose from: {format_list(available, 30)}.{format_hint(pattern, available)}"
            )
        for name in names:
            if name in runs[0].channels:
                features[name] = [_resample_channel(run, name, trials.onset_shift) for run in runs]
            else:
                for feature, level in _list_features(name, rows, runs[0]).items():
                    features[feature] = [_build_boxcars(run.times, run_rows[run.chunk], name, level) for run in runs]
    return pd.DataFrame(np.column_stack([np.concatenate(parts) for parts in features.values()]), columns=list(features))


def _list_features(name: str, rows: pd.DataFrame, first_run: Run) -> dict[str, str | None]:
    """Map feature names to levels: one per level of a text column, or one with the level None for a numeric column."""
    if path := find_file_without(rows, f"events.{name}"):
        raise DataError(f"{path} lacks the column {name!r} that --encode names. Add it there.")
    levels = sorted(set(rows[f"events.{name}"].astype(str)) - {MISSING})
    is_numeric = ~np.isnan(parse_numbers(levels))
    if not levels or 0.5 < is_numeric.mean() < 1:
        raise DataError(
            f"The column {name} of {first_run.events_path} and the other runs must hold all numbers or all names, "
            f"but has: {format_list(np.array(levels)[~is_numeric])}."
        )
    return {name: None} if is_numeric.all() else {f"{name}:{level}": level for level in levels}


def _build_boxcars(times: Array, rows: pd.DataFrame, name: str, level: str | None) -> Array:
    """Return a feature's mean over the TR around each volume. An event of zero duration lasts 1 s."""
    cells = rows[f"events.{name}"]
    amplitudes = np.nan_to_num(parse_numbers(cells)) if level is None else (cells == level).to_numpy(float)
    tr = times[1] - times[0]
    onsets, durations = rows["onset"].to_numpy(), rows["duration"].to_numpy()
    starts = np.where(durations > 0, onsets, onsets - 0.5)
    stops = np.where(durations > 0, onsets + durations, onsets + 0.5)
    overlaps = np.minimum(stops, times[:, None] + tr / 2) - np.maximum(starts, times[:, None] - tr / 2)
    return np.maximum(overlaps, 0) / tr @ amplitudes


def _resample_channel(run: Run, name: str, shift: float) -> Array:
    """Return a channel's mean over the TR around each volume; 0 before and after the recording."""
    if len(run.channels.get(name, ())) < 2:
        raise DataError(f"The run of {run.bold[0]} has no _stim.tsv.gz channel {name!r}, unlike the first. Add it.")
    times = run.channels[name].index.to_numpy() + shift
    values = run.channels[name].to_numpy()
    if not np.isfinite(values).all():
        raise DataError(f"The channel {name!r} of the run of {run.bold[0]} has n/a. Fill it with 0, or a value.")
    tr = run.times[1] - run.times[0]
    period = times[1] - times[0]
    integral = np.append(0, np.cumsum(values) * period)
    volume_edges = np.append(run.times, run.times[-1] + tr) - tr / 2
    channel_edges = np.append(times, times[-1] + period) - period / 2
    return np.diff(np.interp(volume_edges, channel_edges, integral)) / tr

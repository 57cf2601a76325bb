"""Scan a drawn design, with or without a signal or a flaw, and analyse it through its entry point."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd

import bidsmvpa
from benchmarks.calibration.generator import scanner
from benchmarks.calibration.generator.columns import TARGET, HarmlessColumns
from benchmarks.calibration.generator.designs import (
    EFFECTS,
    IN_FOLDS,
    SIDE_COLUMN,
    VOXELS,
    WHOLE_RUNS,
    add_cues,
    draw_trials,
)
from benchmarks.calibration.generator.flaws import Flaw
from bidsmvpa.api.results import Results
from bidsmvpa.group.aggregation import aggregate_results
from bidsmvpa.io.tables.run_tables import MOTION
from bidsmvpa.options import Settings
from bidsmvpa.records import MISSING, Confounds, Run
from bidsmvpa.records.samples import MIN_CONTROL_FEATURES
from bidsmvpa.samples.loading.features import OUTSIDE
from bidsmvpa.simulate import simulation

PERMUTATIONS = 199
TR = 2.0
TARGETS = {"target": np.arange(VOXELS)}
_NETWORK_COUNT = 4
_MOTION_SIZES = np.repeat([0.1, 0.002], 3)


def make_runs(tables, rng, sessions=1, confounds=True, times=None, subject="0"):
    runs = []
    for index, events in enumerate(tables):
        run_times = simulation.make_volume_times(events, TR) if times is None else times[index]
        motion = simulation.simulate_motion(run_times, rng)
        count = 6 if confounds else 0
        run_confounds = Confounds(motion[:, :count], tuple(MOTION[:count]), motion=motion, motion_modelled=confounds)
        entities = {"subject": subject, "session": str(index * sessions // len(tables)), "run": str(index)}
        runs.append(Run(f"run-{index}", entities, run_times, events, run_confounds))
    return runs


def make_settings(design, seed, **overrides):
    """Random runs are drawn only where they can change the verdict."""
    options = {
        "target": TARGET,
        "where": () if design.entry == "participants" else (f"{design.phase_column}=decoded",),
        "model": design.model,
        "cv": design.cv,
        "samples": design.samples,
        "metric": design.metric,
        "seed": seed,
        "random_runs": 0 if design.cv in (*WHOLE_RUNS, "segment:5") else 30,
        "permutations": {"lda": PERMUTATIONS, "ridge": 59, "correlation": 59}.get(design.model, 39),
    }
    options |= {"penalty": {"param": ("penalty=0.02,2",)}, "selection": {"select": (10,)}}.get(design.tuning, {})
    if design.metric == "distinctness":
        del options["model"]
    if design.crossed != "no":
        options |= {"train": (f"{SIDE_COLUMN}=seen",), "test": (f"{SIDE_COLUMN}=imagined",)}
    if "centring" in design.flaw:
        options["normalize"] = "run"
    if "model-by" in design.flaw:
        options["model_by"] = design.phase_column
    return Settings.from_options(**options | overrides)


def draw_events(design, harmless, rng, flaw=None, participant=0):
    """Return each run's events, including the columns that are not recorded."""
    trials = draw_trials(design, rng, participant)
    trials = flaw.record_variable(trials, rng) if flaw else trials
    events = add_cues(harmless.add_columns(trials, rng), design, rng)
    events = flaw.add_events(events, rng) if flaw else events
    return [run_events for _, run_events in events.sort_values("onset", kind="stable").groupby("_run")]


def draw_class_patterns(design, effect_size, rng, is_individual=False):
    """Return orthogonal patterns of equal norm, plus a response that all classes share."""
    effect_size *= EFFECTS[design.paradigm]
    directions = np.linalg.qr(rng.standard_normal((VOXELS, design.classes)))[0].T
    if is_individual:  # QR biases each direction's sign equally for all participants, which would be a shared pattern.
        directions *= rng.choice([-1, 1], (design.classes, 1))
    return effect_size * (np.sqrt(VOXELS) * directions + 0.3)


class Participant:
    """One participant's design, and the series that the signal and the flaw add to each scan."""

    def __init__(self, study, index, patterns):
        design, flaw = study.design, study.flaw
        self.seeds = replace(study.seeds, owner=f"{study.seeds.owner} {index}")
        rng = self.seeds("design")
        tables = draw_events(design, study.harmless, rng, flaw, index)
        has_confounds = design.flaw not in ("motion", "volumes in k-fold")
        self.runs = make_runs(scanner.record_events(tables), rng, design.sessions, has_confounds, subject=str(index))
        self.loadings = rng.standard_normal((6 + _NETWORK_COUNT, study.voxel_count))
        lag = self.seeds("lag").uniform(-1, 1)  # From the canonical HRF.
        self.signals, self.artefacts, recorded_runs = [], [], []
        for run, events in zip(self.runs, tables):
            trials = events[events["_phase"] != "later"]  # The cue evokes the pattern too.
            self.signals.append(simulation.convolve_events(run.times - lag, trials) @ patterns[trials["_code"]])
            arguments = run.times, events, self.loadings, self.runs[0].times[-1]
            self.artefacts.append(flaw.simulate_series(*arguments) if flaw else 0.0)
            steps = flaw.simulate_motion(run.times, events) * _MOTION_SIZES if design.flaw == "motion" else 0.0
            recorded_runs.append(replace(run, confounds=replace(run.confounds, motion=run.confounds.motion + steps)))
        self.design = scanner.make_design(recorded_runs, study.settings)

    def draw_series(self, rng):
        """Return each run's noise, plus the signal in the first `VOXELS` columns."""
        series = [simulation.simulate_noise(run.times, self.loadings, run.confounds.motion, rng) for run in self.runs]
        for noise, signal in zip(series, self.signals):
            noise[:, :VOXELS] += signal
        return series

    def estimate_true_score(self, settings, scan_count=24):
        """Return the mean score of further scans of the same participant, in the same design."""
        loadings = np.vstack(
            [np.tile(self.loadings[:6, :VOXELS], scan_count), np.kron(np.eye(scan_count), self.loadings[6:, :VOXELS])]
        )
        rng = self.seeds("truth")
        series = [
            simulation.simulate_noise(run.times, loadings, run.confounds.motion, rng) + np.tile(signal, scan_count)
            for run, signal in zip(self.runs, self.signals)
        ]
        targets = {str(scan): VOXELS * scan + np.arange(VOXELS) for scan in range(scan_count)}
        scans = scanner.load_samples(self.design, series, settings, targets, {}, has_timing=False)
        return scanner.compute_scores(scans, settings.method).mean()


class Study:
    """A design with its recorded columns, flaw and settings."""

    def __init__(self, design, seeds, effect_size, has_individual_patterns=False, **options):
        self.design = design
        self.seeds = seeds
        self.harmless = HarmlessColumns(design, seeds)
        self.flaw = Flaw(design, seeds, self.harmless) if design.flaw and design.flaw not in IN_FOLDS else None
        nuisances = [*self.harmless.named, *([self.flaw.name] if design.is_named else [])]
        self.settings = make_settings(design, seeds.seed, nuisance=tuple(nuisances), **options)
        if design.has_arrays:  # The array functions get no residuals.
            self.settings = replace(self.settings, trials=replace(self.settings.trials, whiten="none"))
        self.controls = {"control": VOXELS + np.arange(VOXELS)} if "small" in design.control else {}
        if "automatic" in design.control:
            self.controls[OUTSIDE] = VOXELS * (1 + len(self.controls)) + np.arange(MIN_CONTROL_FEATURES)
        self.voxel_count = VOXELS + sum(map(len, self.controls.values()))
        self.rng = seeds("noise")
        streams = [index if has_individual_patterns else 0 for index in range(design.participants)]
        self._draw_participants(
            [draw_class_patterns(design, effect_size, seeds(f"patterns {n}"), has_individual_patterns) for n in streams]
        )

    def _draw_participants(self, patterns):
        self.participants = [Participant(self, index, values) for index, values in enumerate(patterns)]
        if self.design.entry == "across":
            rows = pd.DataFrame({"_code": np.zeros(len(patterns), int), "_run": 0})
            rows = self.harmless.add_columns(rows, self.seeds("participants")).add_suffix("_of_participant")
            self.subject_table = scanner.record_participants(rows, self.settings)

    def draw_data(self):
        """Return the data of a new scan, without the flaw."""
        return [participant.draw_series(self.rng) for participant in self.participants]

    def load_scans(self, data, is_flawed=True):
        """Return the inputs of each analysis. Without the flaw they serve only a score, and so lack the controls."""
        if is_flawed:
            data = [list(map(np.add, series, part.artefacts)) for part, series in zip(self.participants, data)]
        arguments = self.settings, TARGETS, self.controls if is_flawed else {}
        pairs = [(participant.design, series) for participant, series in zip(self.participants, data)]
        if self.design.entry == "across":
            inputs = [scanner.make_inputs(*pair, *arguments) for pair in pairs]
            return [scanner.load_subjects(inputs, self.subject_table, self.settings)]
        return [scanner.load_samples(*pair, *arguments, has_timing=is_flawed) for pair in pairs]


class Cohort(Study):
    """A study of one image for each participant, whose class is a column of participants.tsv."""

    def _draw_participants(self, patterns):
        design, rng = self.design, self.seeds("design")
        cycle = np.repeat(np.arange(design.classes), [2 * design.ratio] + [2] * (design.classes - 1))
        codes = rng.permutation(np.resize(cycle, design.participants))
        rows = pd.DataFrame({TARGET: np.array(design.names)[codes], "_code": codes, "_run": 0})
        rows = self.flaw.record_variable(rows.assign(_unit=rows.index), rng) if self.flaw else rows
        self.subject_table = scanner.record_participants(self.harmless.add_columns(rows, rng), self.settings)
        padding = ((0, 0), (0, self.voxel_count - VOXELS))
        self.signals = np.pad(patterns[0][codes], padding)
        self.artefacts = np.pad(self.flaw.compute_amplitudes(rows), padding) if self.flaw else 0.0
        self.loadings = rng.standard_normal((_NETWORK_COUNT, self.voxel_count))
        inputs = [scanner.make_image_inputs(image, self.settings, TARGETS, self.controls) for image in self.draw_data()]
        self.analysis = scanner.load_subjects(inputs, self.subject_table, self.settings)

    def draw_data(self):
        networks = self.rng.standard_normal((len(self.signals), _NETWORK_COUNT)) @ self.loadings
        return self.signals + self.rng.standard_normal(self.signals.shape) + 0.15 * networks

    def load_scans(self, data, is_flawed=True):
        X = np.asfortranarray(data + is_flawed * self.artefacts, np.float32)
        return [replace(self.analysis, samples=replace(self.analysis.samples, X=X))]


def create_study(design, *arguments, **options):
    return (Cohort if design.entry == "participants" else Study)(design, *arguments, **options)


def analyse_participants(scans, method):
    """Return each participant's results by label, and the group's."""
    subjects = {
        str(index): scanner.analyse_samples(scan, replace(method, seed=method.seed + index))
        for index, scan in enumerate(scans)
    }
    return subjects, Results.from_record(aggregate_results(subjects, 999, method.seed))


def run_entry_point(design, scans, settings, unit=1.0):
    """Analyse the participants' `scans`. Arrays are scaled by `unit`, which must not change the results."""
    method = settings.method
    if design.entry == "group":
        return analyse_participants(scans, method)[1]
    if not design.has_arrays:
        return scanner.analyse_samples(scans[0], method)
    X = np.vstack([scan.samples.X[:, :VOXELS] for scan in scans]) * (unit if design.model == "lda" else 1)
    table = pd.concat([_fill_block_cells(scan.samples, settings.trials.nuisance) for scan in scans])
    columns = {f"{name}s": table[name] for name in ("session", "subject", "block", "onset", "duration")}
    if design.samples == "condition":  # These samples are not time intervals.
        del columns["onsets"], columns["durations"]
    options = {
        name: getattr(method, name)
        for name in ("model", "cv", "metric", "normalize", "select", "permutations", "random_runs", "seed")
    }
    nuisances = {name: _parse_cells(table[f"events.{name}"].to_numpy()) for name in settings.trials.nuisance}
    options |= {"params": {"penalty": [0.02, 2]} if method.param else None, "nuisance": nuisances}
    if design.entry == "searchlight":
        image = nib.Nifti1Image(X.T.reshape(4, 3, 3, -1), np.diag([3.0, 3, 3, 1]))
        return bidsmvpa.searchlight(image, table["label"], table["chunk"], radius=3, nprocs=1, **columns, **options)
    return bidsmvpa.decode(X, table["label"], table["chunk"], nprocs=1, **columns, **options)


def _fill_block_cells(samples, names):
    """Return the sample table. Where the words of a column vary within a block, it has n/a: use the first event's."""
    if not samples.events or samples.metadata.unit != "block":
        return samples.table
    columns = [f"events.{name}" for name in names]
    first_events = samples.events.table.query("decoded").groupby(["chunk", "block"])[columns].first()
    cells = samples.table[["chunk", "block"]].join(first_events, on=["chunk", "block"])
    return samples.table.assign(
        **{name: samples.table[name].where(samples.table[name] != MISSING, cells[name]) for name in columns}
    )


def _parse_cells(cells):
    """Return text cells as `pandas.read_csv` would: numbers if all are, with NaN for missing values."""
    cells = np.where(cells == MISSING, np.nan, cells)
    try:
        return pd.to_numeric(cells)
    except ValueError:
        return cells

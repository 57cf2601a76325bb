"""Load the samples of ``group --cv subject``, on the features that all subjects share."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from bidsmvpa.errors import ErrorCollector, UsageError
from bidsmvpa.io.bids.study import Study
from bidsmvpa.io.images.spaces import validate_same_space
from bidsmvpa.io.tables.participants import assign_families, read_participants, read_required_columns
from bidsmvpa.options import Settings, TrialOptions
from bidsmvpa.records import Array, Data, Neighbours, Nuisance, Samples, SampleVariants, TimePoints
from bidsmvpa.records.cells import map_number_spellings
from bidsmvpa.records.metadata import SampleMetadata
from bidsmvpa.runtime.executor import SERIAL, Executor
from bidsmvpa.runtime.resources import MEGABYTE
from bidsmvpa.samples.design import Design
from bidsmvpa.samples.events.labels import label_rows, split_factors
from bidsmvpa.samples.events.nuisances import NUISANCE_PREFIX, summarize_columns
from bidsmvpa.samples.events.targets import make_target
from bidsmvpa.samples.loading.estimation import Estimates, ExtractionOutputs, estimate_samples
from bidsmvpa.samples.loading.features import FeatureSelection, intersect_features, select_features
from bidsmvpa.samples.loading.inputs import SubjectInputs, read_inputs
from bidsmvpa.samples.loading.subject import AnalysisInputs, Preflight, VariantBuilder
from bidsmvpa.samples.nuisances import build_events

_SUMMARY_EXCLUSIONS = ["events.onset", "events.volume"]


@dataclass(frozen=True)
class SubjectTable:
    """The analysed subjects, and what participants.tsv says of them."""

    subjects: list[str]
    missing: list[str]
    rows: pd.DataFrame
    labels: Mapping[str, str]  # By subject. Empty unless the target is a column of participants.tsv.
    family: str | None
    nuisance_names: list[str]

    @classmethod
    def from_study(cls, study: Study, trials: TrialOptions, family: str | None) -> SubjectTable:
        """Read participants.tsv, and validate the columns and rows that the options need."""
        path = study.bids / "participants.tsv"
        target = trials.target
        rows = read_participants(study.bids, [*trials.nuisance, target, *target.split("+"), family or target])
        factors = split_factors(target, rows.add_prefix("events."))
        has_target = set(factors) <= set(rows)
        subjects = list(study.subjects)
        if family:
            read_required_columns(study.bids, [family], "--family", subjects)
        if has_target:
            read_required_columns(study.bids, trials.nuisance, "--nuisance", subjects)
        if not has_target:
            return cls(subjects, list(study.without_bold), rows, {}, family, [])
        rules = TrialOptions(target=target, classes=trials.classes, regress=trials.regress, circular=trials.circular)
        labelled = label_rows(rows.loc[subjects].add_prefix("events.").assign(source=str(path)), rules)
        labels = labelled["label"][labelled["decoded"]].to_dict()
        names = [name for name in trials.nuisance if name not in factors]
        missing = [*study.without_bold, *(subject for subject in subjects if subject not in labels)]
        return cls(list(labels), missing, rows.drop(columns=list({*factors} - {family})), labels, family, names)

    def build_sample_table(self, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Return one row per subject if subjects have labels, and otherwise the concatenated ``tables``."""
        if self.labels:
            table = pd.DataFrame({"subject": list(self.labels), "chunk": "all", "label": list(self.labels.values())})
            rows = self.rows.loc[self.subjects].drop(columns="participant_id").reset_index(drop=True)
            table = table.join([rows.add_prefix("events."), rows[self.nuisance_names].add_prefix(NUISANCE_PREFIX)])
            trials = [
                subject_table.drop(columns=_SUMMARY_EXCLUSIONS, errors="ignore") for subject_table in tables.values()
            ]
            table = table.join(pd.DataFrame([summarize_columns(rows, trials[0]) for rows in trials]))
        else:
            table = pd.concat(tables.values(), ignore_index=True)
            table = table.replace({name: map_number_spellings(table[name]) for name in table.filter(["label", "item"])})
        if self.family:
            table["family"] = table["subject"].map(assign_families(self.rows[self.family]))
        return table


def load_all_subjects(
    study: Study, settings: Settings, work_dir: str | None, executor: Executor, preflight: Preflight
) -> AnalysisInputs:
    """Load all subjects into one analysis. Each is read as at the participant level, so both share the cache."""
    participants = SubjectTable.from_study(study, settings.trials, settings.group.family)
    inputs, builders = _read_inputs(study, participants, settings)
    analysis = merge_subjects(inputs, participants, settings, work_dir, executor, preflight)
    if builders:
        analysis = replace(analysis, samples=replace(analysis.samples, variants=_merge_variants(builders, analysis)))
    analysis.samples.metadata.excluded += [f"sub-{label}" for label in study.exclusions.subjects]
    return analysis


def merge_subjects(
    inputs: Mapping[str, SubjectInputs],
    participants: SubjectTable,
    settings: Settings,
    work_dir: str | None,
    executor: Executor,
    preflight: Preflight,
) -> AnalysisInputs:
    """Estimate the samples of each subject's ``inputs``, and stack them."""
    samples = _merge_samples(inputs, participants, settings.trials)
    analysis = AnalysisInputs(samples, [path for subject in inputs for path in inputs[subject].sources])
    if settings.data.design_only:
        return analysis
    spaces = {subject: inputs[subject].space for subject in inputs}
    validate_same_space(spaces, {subject: inputs[subject].space_label for subject in inputs}, "--cv subject")
    brains = [masks.union for subject in inputs if (masks := inputs[subject].masks)]
    brain_union = reduce(np.logical_or, brains) if brains else None
    has_searchlight = bool(settings.method.searchlight)
    selections = {subject: select_features(inputs[subject], has_searchlight, brain_union) for subject in inputs}
    features = intersect_features(selections)
    first_inputs = next(iter(inputs.values()))
    preflight(analysis.with_features(features, first_inputs, features.required))
    usable_targets: dict[str, dict[str, Array]] = {name: {} for name in features.targets}
    slice_count = max(len(samples.hrfs), 1) + (samples.over_time.slice_count if samples.over_time else 0)
    subject_bytes = 2 * MEGABYTE + 4 * first_inputs.space.size + 32 * len(features.required)  # Design, masks, indices.
    reserved_bytes = 4 * len(samples.table) * len(features.required) * slice_count + len(inputs) * subject_bytes
    reader = replace(executor, progress=None, reserved_bytes=reserved_bytes)

    def estimate_subject(subject: str) -> Estimates:
        selection = selections.pop(subject)
        estimates = estimate_samples(inputs[subject], selection, ExtractionOutputs(timing=False), work_dir, reader)
        is_usable = np.bincount(estimates.columns[estimates.is_usable], minlength=spaces[subject].size) > 0
        for name, by_subject in usable_targets.items():
            by_subject[f"sub-{subject}"] = selection.targets[name][is_usable[selection.targets[name]]]
        return estimates

    subjects = executor.map("Reading participants", str, list(inputs))  # For the progress bar; the reads are serial.
    estimates = _stack_estimates(map(estimate_subject, subjects), features.required, samples)
    for name, by_subject in usable_targets.items():
        features.record_loss(name, by_subject)
    return analysis.with_estimates(features, first_inputs, estimates)


def _merge_variants(builders: list[VariantBuilder], analysis: AnalysisInputs) -> SampleVariants:
    """Return the variants that all subjects allow. Each reads the images again, since all would not fit in memory."""
    assert analysis.anatomy
    main = {name: value for name, value in builders[0].main.items() if name != "whiten"}
    allowed = [builder.list_alternatives() for builder in builders]
    alternatives = {
        name: allowed[0][name] if all(one[name] == allowed[0][name] for one in allowed) else () for name in main
    }
    features = analysis.anatomy.columns[np.unique(analysis.regions.indices)]
    columns = np.searchsorted(features, analysis.anatomy.columns).clip(max=len(features) - 1)
    selection = FeatureSelection({"": features}, {}, np.arange(0), set())
    samples = replace(analysis.samples, over_time=None, neighbours=None)

    def estimate_variant(choices: Mapping[str, str]) -> Data:
        changes = {name: choices[name] for name in main if choices[name] != main[name]} | {"whiten": "none"}
        inputs = (replace(builder.inputs, design=builder.get_design(**builder.main | changes)) for builder in builders)
        parts = (estimate_samples(one, selection, ExtractionOutputs(timing=False), None, SERIAL) for one in inputs)
        stacked = _stack_estimates(parts, features, samples)
        return Data((stacked.X, *stacked.alternatives)).transform(lambda X: X.T[columns].T, columns)

    return SampleVariants(main, alternatives, estimate_variant)


def _read_inputs(
    study: Study, participants: SubjectTable, settings: Settings
) -> tuple[dict[str, SubjectInputs], list[VariantBuilder]]:
    trials = settings.trials
    constants = {}
    if participants.labels:  # Each subject is read as one class: the mean response to the selected trials.
        if trials.train or trials.item:
            raise UsageError("--train, --test and --item cannot go with a --target from participants.tsv.")
        estimator = "condition" if trials.samples == "auto" and not settings.data.betas else trials.samples
        trials = replace(trials, classes=(), regress=False, circular=None, nuisance=(), samples=estimator)
        constants[trials.target] = "all"
    errors = ErrorCollector()
    inputs, builders, settings = {}, [], replace(settings, trials=trials)
    for subject in participants.subjects:
        with errors.collect():
            subject_errors = ErrorCollector()
            inputs[subject] = read_inputs(study, subject, settings, subject_errors, constants)
            subject_errors.raise_any()
            if inputs[subject].design and settings.method.robustness is not None:
                builders.append(VariantBuilder(study, inputs[subject], settings, constants))
                builders[-1].validate_choices()
    errors.raise_any()
    return inputs, builders


def _stack_estimates(subject_estimates: Iterable[Estimates], columns: Array, samples: Samples) -> Estimates:
    """Stack the ``columns`` of each subject's estimates, consuming one subject at a time to limit memory."""
    is_usable = np.ones(len(columns), bool)
    mean = None
    stacked: list[Array] = []  # Each of shape (slices, features, samples).
    patterns, start = [], 0
    for estimates in subject_estimates:
        indices = np.searchsorted(estimates.columns, columns)
        sources = [X for X in (estimates.X, *estimates.alternatives, estimates.over_time) if X is not None]
        slices = [X.T.reshape(-1, len(estimates.columns), len(X)) for X in sources]  # `over_time` has several.
        stacked = stacked or [np.empty((len(X), len(columns), len(samples.table)), np.float32) for X in slices]
        rows = slice(start, start := start + (1 if samples.metadata.averaged else len(estimates.X)))
        for destination, X in zip(chain(*stacked), chain(*slices)):
            destination[:, rows] = X[indices].mean(axis=1, keepdims=True) if samples.metadata.averaged else X[indices]
        if samples.neighbours:
            patterns.append(np.mean(estimates.patterns, axis=0)[..., indices])
        is_usable &= estimates.is_usable[indices]
        mean = estimates.mean if mean is None else mean
        del estimates, sources, slices, X  # Before the next subject is read.
    X, *alternatives = (array.reshape(-1, start).T for array in stacked)
    over_time = alternatives.pop() if samples.over_time else None
    is_usable &= np.ptp(X, axis=0) > 0
    return Estimates(X, columns, is_usable, mean, patterns=patterns, alternatives=alternatives, over_time=over_time)


def _merge_samples(inputs: Mapping[str, SubjectInputs], participants: SubjectTable, trials: TrialOptions) -> Samples:
    """Return the subjects' joint ``Samples``, with an ``X`` of zero columns."""
    table = participants.build_sample_table({subject: _get_rows(inputs[subject], participants) for subject in inputs})
    metadata = replace(_merge_metadata(inputs, participants), samples=len(table))
    designs = [design for subject in inputs if (design := inputs[subject].design)]
    if participants.labels:
        motions = pd.Series(list(metadata.motions.values()), dtype=float)
        columns = motions.fillna(motions.mean()).to_numpy()[:, None] ** [1, 2]
        nuisances = [Nuisance("mean motion", columns, "motion")] if motions.count() > 1 else []
    else:
        nuisances = _stack_nuisances(designs) if designs else []
    samples = Samples(np.zeros((len(table), 0)), table, make_target(table, trials), nuisances, metadata=metadata)
    if designs and not participants.labels:
        samples = replace(samples, events=build_events(designs, table["label"], samples.target))
    hrfs, points = next(iter(inputs.values())).hrfs, _merge_time_points(designs, metadata.averaged)
    return replace(samples, neighbours=_merge_neighbours(designs), hrfs=hrfs, over_time=points)


def _get_rows(inputs: SubjectInputs, participants: SubjectTable) -> pd.DataFrame:
    """Return a subject's samples or, if those are averaged to one, the trials behind them."""
    return inputs.design.event_table.query("decoded") if participants.labels and inputs.design else inputs.table


def _stack_nuisances(designs: list[Design]) -> list[Nuisance]:
    """Stack the nuisances that every subject has."""
    by_name: dict[str, list[Nuisance]] = {}
    for nuisance in (nuisance for design in designs for nuisance in design.nuisances):
        by_name.setdefault(nuisance.name, []).append(nuisance)
    return [
        replace(max(parts, key=lambda part: part.role == "named"), values=np.vstack([part.values for part in parts]))
        for parts in by_name.values()
        if len(parts) == len(designs) and len({part.values.shape[1] for part in parts}) == 1
    ]


def _merge_time_points(designs: list[Design], is_averaged: bool) -> TimePoints | None:
    grids = [design.over_time for design in designs if design.over_time]
    if any(not np.array_equal(grid.times, grids[0].times) for grid in grids):
        raise UsageError("The participants differ in TR, and so in their time points. Give --times a step.")
    if len({grid.training for grid in grids}) > 1:
        raise UsageError("--train and --test differ in timing for only some participants. Give --train-times.")
    if not grids:
        return None
    masks: dict[str, Any] = {
        name: np.hstack([getattr(grid, name).all() if is_averaged else getattr(grid, name) for grid in grids])
        for name in ("is_complete", "is_trainable")
    }
    return replace(max(grids, key=lambda grid: grid.delay), **masks)


def _merge_neighbours(designs: list[Design]) -> Neighbours | None:
    """Return None unless all subjects' trials have the same phases and number of target columns."""
    parts = [design.phase_design.neighbours for design in designs if design.phase_design]
    if len(parts) < len(designs) or len({(part.kinds, part.leaked.shape[2]) for part in parts}) != 1:
        return None
    leaked = np.concatenate([part.leaked for part in parts], axis=1)
    return Neighbours(parts[0].kinds, np.mean([part.gains for part in parts], axis=0), leaked)


def _merge_metadata(inputs: Mapping[str, SubjectInputs], participants: SubjectTable) -> SampleMetadata:
    parts = [inputs[subject].describe_samples() for subject in inputs]
    if len(kinds := sorted({(part.estimator, part.unit) for part in parts})) > 1:
        raise UsageError(f"--samples auto chose differently for different participants ({kinds}). Set --samples.")
    return replace(
        parts[0],
        averaged=bool(participants.labels),
        subjects=list(inputs),
        missing=participants.missing,
        runs=sum(part.runs for part in parts),
        motion=None,
        motions={subject: part.motion for subject, part in zip(inputs, parts)},
        high_motion={name: fraction for part in parts for name, fraction in part.high_motion.items()},
        balanced_until_censored=any(part.balanced_until_censored for part in parts),
        excluded=[name for part in parts for name in part.excluded],
        notes=[],
        dropped=dict(sum((inputs[subject].dropped for subject in inputs), Counter())),
    )

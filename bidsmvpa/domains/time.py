"""Time points within regions. Neighbouring times form clusters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from bidsmvpa.domains.domain import Statistic, StatisticResult
from bidsmvpa.domains.tabular import Regions, TabularDomain, join_key
from bidsmvpa.errors import DataError, UsageError, format_count
from bidsmvpa.inference.pvalues import ALPHA
from bidsmvpa.io.results import Results, Subjects, format_subjects
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Array, Data, FeatureSets, Layout, TimePoints, factorize_columns
from bidsmvpa.records.metadata import TimeSummary
from bidsmvpa.samples.events.overlap import BOLD_FALL_SECONDS, BOLD_RISE_SECONDS

_TIME_COLUMNS = ("time", "train_time", "test_time")


@dataclass(frozen=True)
class TimeCourses(TabularDomain):
    """Each region at each time is one feature set. A ``test_time`` dimension is a second axis of time."""

    times: Array
    prestimulus_count: int = 0
    overlap_notes: tuple[str, ...] = ()
    training: str = ""  # As in `TimePoints`.
    truncated_count: int = 0  # The samples that the time course leaves out.

    name = "time"
    suffix = "timecourse"
    description = "at each time from the onset"
    seed_purpose = "times"

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> Self | None:
        points = evaluation.samples.over_time
        if not points or not len(evaluation.regions):
            return None
        if points.training and points.sides_differ and evaluation.method.both_ways:
            raise UsageError(
                "The trials of --train and --test differ in timing, so --both-ways would average two unrelated time "
                "courses. Omit it, and run the other direction under another --name."
            )
        has_trials = evaluation.samples.metadata.estimator != "condition"
        layout = evaluation.plan.layout
        if points.training and layout.side.any() and not evaluation.method.both_ways:
            layout = Layout.from_table(evaluation.samples.table[layout.side == 1])
        notes = _describe_overlap(layout, points) if has_trials else ()
        truncated_count = int((~evaluation.time_mask).sum())
        roles = Regions.from_evaluation(evaluation).roles
        return cls(roles, points.times, points.prestimulus_count, notes, points.training, truncated_count)

    @classmethod
    def from_subjects(cls, subjects: Subjects) -> Self | None:
        first = next(iter(subjects.values()))
        if not first.has("timecourse"):
            return None
        prestimulus_count = min(results.metadata.times_before for results in subjects.values())
        roles = Regions.from_subjects(subjects).roles
        domain = cls(roles, _read_times(first), prestimulus_count, tuple(first.metadata.overlap))
        domain.validate_subjects(subjects)
        if others := [label for label in subjects if subjects[label].metadata.trained_on != first.metadata.trained_on]:
            raise DataError(
                f"The time courses of {format_subjects(others)} and {first.prefix} were trained on different data. "
                "Run all again with --train-times glm or --train-times same, and --overwrite."
            )
        return replace(domain, training=first.metadata.trained_on)

    def validate_subjects(self, subjects: Subjects) -> None:
        for label, results in subjects.items():
            if results.has("timecourse") and not np.array_equal(_read_times(results), self.times):
                raise DataError(
                    f"The results of sub-{label} have different time points from the others', as when TRs differ. "
                    "Run all again with the same --times FIRST:LAST:STEP, and --overwrite."
                )

    def select_samples(self, evaluation: Evaluation, uses_model: bool) -> Evaluation:
        points = evaluation.samples.over_time
        assert points
        is_shared = uses_model or not points.training
        return evaluation.over_time if is_shared else evaluation.select_time_samples(points.is_complete)

    def iter_feature_sets(self, evaluation: Evaluation) -> Iterator[tuple[Data, FeatureSets]]:
        samples, regions = evaluation.samples, evaluation.regions
        assert samples.over_time
        for index, name in enumerate(regions.names):
            sets = samples.over_time.make_feature_sets(regions[index])
            yield samples.data_over_time, replace(sets, names=(name,) * len(sets))

    def replace_training_samples(
        self, evaluation: Evaluation, data: Data, sets: FeatureSets
    ) -> tuple[Data, FeatureSets]:
        points, is_train = evaluation.samples.over_time, evaluation.plan.layout.side == 0
        if not points or not points.training or is_train.all() or evaluation.method.both_ways:
            return data, sets
        slices = (
            data.versions[0].T[points.make_feature_sets(sets[0], True).indices].reshape(-1, len(sets[0]), len(is_train))
        )
        slices[:-1, :, is_train] = slices[-1][:, is_train]
        substituted = data.transform(lambda _: slices[:-1].reshape(-1, len(is_train)).T, sets.indices)
        return substituted, replace(sets, indices=np.arange(len(sets.indices)))

    def get_coordinates(self, statistic: Statistic) -> pd.DataFrame:
        regions = self.list_regions(statistic)
        axis = "train_time" if "test_time" in statistic.dimensions else "time"
        return pd.DataFrame({"region": np.repeat(regions, len(self.times)), axis: np.tile(self.times, len(regions))})

    def build_adjacency(self, points: pd.DataFrame) -> sparse.csr_array:
        """Connect the points that differ only in one time, by one step."""
        edges = []
        for axis in points.columns.intersection(_TIME_COLUMNS):
            lines = factorize_columns(*(points[name] for name in points if name != axis))
            order = np.argsort(lines, kind="stable")
            edges.append(np.stack([order[:-1], order[1:]])[:, np.diff(lines[order]) == 0])
        pairs = np.hstack(edges)
        upper = sparse.csr_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (len(points),) * 2)
        return sparse.csr_array(upper + upper.T)

    def write(self, results: Results, result: StatisticResult, store_null: bool = False) -> None:
        super().write(results, result, store_null)
        key, label = self.get_key(result.statistic), result.statistic.label
        if result.clusters is not None:  # No column gives a cluster's edges: they are not where an effect starts.
            peaks = result.points.iloc[result.clusters["peak"]].reset_index(drop=True)
            clusters = result.clusters.drop(columns="peak").rename(columns={"size": "n_points"})
            names = peaks[["region"]].assign(map=result.statistic.column_prefix + key)
            table = pd.concat([names, clusters, peaks.drop(columns="region")], axis=1)
            results.append_rows(join_key(key, "clusters"), table.rename(columns={"test_time": "time"}))
            results.descriptions[join_key(key, "clusters")] = f"Clusters of the {label} in time, each with its peak."
        if self.should_retain_null(result.statistic) and result.scores.shape[1] > 1:
            low, high = np.quantile(result.scores[:, 1:], [0.025, 0.975], axis=1)
            results.tables[join_key(key, "band")] = result.points.assign(null_low=low, null_high=high)
            results.descriptions[join_key(key, "band")] = f"The middle 95% of the permuted {label} at each time."

    def summarize(self, result: StatisticResult) -> TimeSummary:
        """Count the target regions' points that are significant alone or in a cluster."""
        is_target = result.points["region"].map(self.roles) == "target"
        p = np.fmin(result.columns["p_fwe"], result.columns["p_cluster"])[is_target]
        extent = [float(self.times[0]), float(self.times[-1]), len(self.times)]
        return {"times": extent, "significant": int((p <= ALPHA).sum()), "size": len(p)}

    def estimate_memory(self, evaluation: Evaluation) -> float:
        sample_count = len(evaluation.samples.table)
        score_bytes = len(self.roles) * 40 * (1 + evaluation.method.permutations + sample_count)
        pattern_bytes = 4 * sample_count * evaluation.feature_count * (2 if self.truncated_count else 1)
        return (len(self.times) + bool(self.training)) * (pattern_bytes + score_bytes)

    def estimate_group_memory(self, subjects: Subjects, permutations: int) -> int:
        return 5 * permutations + 4000

    def should_retain_null(self, statistic: Statistic) -> bool:
        return statistic.group_test == "permutation" and not statistic.dimensions

    def add_metadata(self, results: Results) -> None:
        results.metadata.times_before = self.prestimulus_count
        results.metadata.overlap = list(self.overlap_notes)
        results.metadata.notes += self.overlap_notes
        results.metadata.trained_on, results.metadata.truncated = self.training, self.truncated_count
        if count := self.truncated_count:
            samples = format_count(count, "sample")
            results.metadata.notes.append(f"Left out of the time course alone: {samples} near a run's edge.")


def _read_times(results: Results) -> Array:
    return results.tables.read("timecourse")["time"].unique().astype(float)


def _describe_overlap(layout: Layout, points: TimePoints) -> tuple[str, ...]:
    """Return a note if the time points typically hold the response to the previous or the next trial."""
    earlier, later = layout.order[:-1], layout.order[1:]
    in_same_run = layout.chunk[earlier] == layout.chunk[later]
    if not layout.has_onsets or not in_same_run.any():
        return ()
    interval = float(np.median((layout.onset[later] - layout.onset[earlier])[in_same_run]))
    previous_end = float(np.median(layout.duration)) + BOLD_FALL_SECONDS * points.is_bold - interval
    next_start = interval + BOLD_RISE_SECONDS * points.is_bold
    clauses = []
    if points.times[0] < previous_end:
        clauses.append(f"those before {previous_end:.3g} s still hold the response to the one before")
    if points.times[-1] > next_start:
        clauses.append(f"those after {next_start:.3g} s already hold the response to the next")
    note = (
        f"Trials start {interval:.3g} s apart (median), so time points overlap their neighbours: "
        f"{', and '.join(clauses)}. In a random order that only adds noise. For any other, see the check "
        "time_overlap."
    )
    return (note,) if clauses else ()

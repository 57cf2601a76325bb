"""A statistic, the interface of a domain, and the statistic's result over a domain."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse

from bidsmvpa.engine.tfce import compute_tfce
from bidsmvpa.inference.pvalues import ALPHA, Correction, compute_min_p
from bidsmvpa.io.results import Results, Subjects
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.model_selection.evaluation import Peak
from bidsmvpa.records import Array, Data, FeatureSets
from bidsmvpa.records.metadata import Metadata

GROUP_NULL_SIZE = 100  # The permutations that a subject stores for the group's test.
MAP_TFCE_SIZE = 199  # The permutations of a subject's map for TFCE. 1000 would add up to 10% to a searchlight's time.
_MAX_CHECKED_PEAKS = 10
MEAN_COLUMNS = ("value", "ci_low", "ci_high", "sd", "n_subjects", "p", "p_fwe")  # Of what the group only averages.
# Rewrites the subjects' tables so that equal levels have equal keys. Retained rows keep their index.
type TableAligner = Callable[[dict[str, pd.DataFrame]], dict[str, pd.DataFrame]]
type SubjectObserver = Callable[[str, Array], None]  # Gets each subject's label and scores (points, columns).


@dataclass(frozen=True)
class Statistic:
    """A quantity that a measure computes for each feature set, and for each level of its ``dimensions``.

    The group's ``permutation`` test draws one permutation from each subject, and its ``sign_flip`` test flips the
    signs of value minus ``chance``. Control regions are a ``separate`` family of tests, ``joint`` or ``omitted``.
    """

    name: str  # The column of its values.
    label: str  # Its name in sentences and on axes.
    chance: float = 0.0
    bounds: tuple[float, float] = (-math.inf, math.inf)
    alternative: Literal["greater", "two-sided"] | None = "greater"  # None if it is not tested.
    group_test: Literal["permutation", "sign_flip"] | None = "permutation"
    dimensions: tuple[str, ...] = ()  # The columns that identify a level, such as `model`.
    attributes: tuple[str, ...] = ()  # Further columns that describe a level.
    domains: tuple[str, ...] = ("regions", "time", "searchlight")
    controls: Literal["separate", "joint", "omitted"] = "separate"
    has_baseline: bool = False  # Whether each subject's column `null_mean` replaces `chance` in the sign flips.
    is_continuous: bool = False  # Whether ties between permuted labels can only be symmetries.
    is_transfer: bool = False  # Whether the group flips its signs because it claims a shared code.
    is_comparable: bool = True  # Whether --compare and --covariate apply, given that the group tests it.
    contrast_dimension: str | None = None  # A dimension whose levels the group compares in pairs.
    caption: str = ""  # How to read its default figure.
    derivation: Literal["", "contrast", "covariate"] = ""
    # The defaults of the rest suit a new statistic. Other values keep released formats and seeds.
    table: str = ""  # The stem of its files' suffixes, if not `name`. Statistics with the same points may share one.
    map_prefix: str | None = None  # The start of its maps' `stat-` labels, if not the stem.
    column_prefix: str = ""
    columns: tuple[str, ...] = ("n_subjects", "value", "ci_low", "ci_high", "p", "p_fwe", "p_cluster", "p_tfce")
    sort_by: tuple[str, ...] = ()  # The columns that group its rows, if not the domain's coordinates.
    seed_purpose: str = ""  # The random stream of the group's null, if not the domain's.

    @property
    def stem(self) -> str:
        """The letters and digits that name its files."""
        return self.table or self.name.replace("_", "")

    def describe_scope(self, description: str) -> str:
        """Return the ``description`` of a domain's points, unless this statistic has a value for each pair of them."""
        return "at each pair of a training and a test time" if "test_time" in self.dimensions else description

    def to_transfer(self) -> Statistic:
        """Describe the group's test of a shared code, which permuted labels cannot give: they test for information."""
        return replace(self, group_test="sign_flip", is_transfer=True)

    def to_contrast(self) -> Statistic:
        """Describe the paired difference between two sets of this statistic's values."""
        prefix = "change in the" if self.label.startswith("difference") else "difference in"
        contrast = self._derive("contrast", "difference", f"{prefix} {self.label}")
        return replace(contrast, group_test="sign_flip", controls="joint", columns=Statistic.columns)

    def to_covariate_effect(self) -> Statistic:
        """Describe the t statistic of each term in a linear model of this statistic's values."""
        effect = replace(
            self._derive("covariate", "t", f"t for the {self.label}"), group_test=None, controls="separate"
        )
        columns = ("estimate", "ci_low", "ci_high", "value", "p", "p_fwe", "p_cluster", "p_tfce")
        return replace(effect, dimensions=(*self.dimensions, "term"), columns=columns, sort_by=("role", "term"))

    def _derive(self, derivation: Literal["contrast", "covariate"], name: str, label: str) -> Statistic:
        unbounded = replace(self, chance=0.0, bounds=Statistic.bounds, alternative="two-sided", has_baseline=False)
        renamed = replace(unbounded, name=self.column_prefix + name, label=label, table=self.stem)
        return replace(renamed, derivation=derivation, is_transfer=False)


class Domain(Protocol):
    """Feature sets, with their coordinates and adjacency. A *point* is one set at one level of a statistic."""

    name: ClassVar[str]
    seed_purpose: ClassVar[str]  # The random stream of the group's null.
    is_map: ClassVar[bool] = False  # Whether results are stored as images, which have no intervals.
    is_dense: ClassVar[bool] = True  # Whether the points are so many that their null is summed in single precision.

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation) -> Self | None:
        """Create the domain, or return None if the analysis does not ask for it. This reads no data."""

    @classmethod
    def from_subjects(cls, subjects: Subjects) -> Self | None:
        """Create the group's domain, or return None if the ``subjects`` have no results in it."""

    def validate_subjects(self, subjects: Subjects) -> None:
        """Raise ``DataError`` unless the results of ``subjects`` have this domain's coordinates."""
        return

    def select_samples(self, evaluation: Evaluation, uses_model: bool) -> Evaluation:
        """Return ``evaluation`` for the samples that have this domain's data; see ``Measure.uses_model``."""
        return evaluation

    def iter_feature_sets(self, evaluation: Evaluation) -> Iterator[tuple[Data, FeatureSets]]:
        """Yield the feature sets in the order of their coordinates, in groups, with the data that they index."""

    def replace_training_samples(
        self, evaluation: Evaluation, data: Data, sets: FeatureSets
    ) -> tuple[Data, FeatureSets]:
        """Return one group of sets in which a cross-classification's training samples hold what is trained on."""
        return data, sets

    def get_coordinates(self, statistic: Statistic) -> pd.DataFrame:
        """Return a row for each feature set."""

    def get_families(self, statistic: Statistic, points: pd.DataFrame) -> Array:
        """Return each point's family of tests, numbered from 0."""

    def build_adjacency(self, points: pd.DataFrame) -> sparse.csr_array | None:
        """Return which of one family's ``points`` are neighbours, or None if they form no clusters."""
        return None

    def should_retain_null(self, statistic: Statistic) -> bool:
        """Return whether the result keeps all its permutations in memory, for the checks and summaries."""

    def estimate_memory(self, evaluation: Evaluation) -> float:
        """Return the bytes that this domain adds to an analysis."""

    def estimate_group_memory(self, subjects: Subjects, permutations: int) -> int:
        """Return the bytes that aggregating the ``subjects`` needs for each point."""

    def add_metadata(self, results: Results) -> None:
        """Add to ``results`` what describes the domain itself."""
        return

    def write(self, results: Results, result: StatisticResult, store_null: bool = False) -> None:
        """Add ``result`` to ``results``, with the first permutations for the group if ``store_null``."""

    def read_subjects(self, subjects: Subjects, statistic: Statistic, align: TableAligner) -> SubjectValues | None:
        """Read every subject's values of ``statistic``. Return None if some subject lacks them."""


@dataclass
class StatisticResult:
    """The observed values, retained null, intervals and p-values of one statistic in one domain."""

    statistic: Statistic
    domain: Domain
    points: pd.DataFrame  # The domain's coordinates and the statistic's level, for each value.
    scores: Array  # Shape (points, 1 + retained permutations).
    columns: dict[str, Array] = field(default_factory=dict)  # Each point's `value`, `p`, `p_fwe`, `ci_low` and so on.
    clusters: pd.DataFrame | None = None  # A row for each cluster, whose `peak` is an index into `points`.
    subject_values: Array | None = None  # In the group: shape (subjects, points).

    def to_table(self) -> pd.DataFrame:
        """Return the points, with those of the statistic's columns that this result has."""
        statistic = self.statistic
        names = {key: statistic.column_prefix + key for key in statistic.columns if key in self.columns}
        names |= {key: name for key, name in (("value", statistic.name), ("n_subjects", "n_subjects")) if key in names}
        return self.points.join(pd.DataFrame({name: self.columns[key] for key, name in names.items()}))

    def record_min_p(self, metadata: Metadata, scope: str = "in each region") -> None:
        """Record this test in ``metadata`` if its null is too coarse for any point's p to reach ``ALPHA``."""
        terms = self.points.get("term", np.zeros(len(self.points)))
        min_p = pd.Series(self.columns.get("min_p"), self.points.index, float).groupby(terms, sort=False).min()
        for term, p in min_p[min_p > ALPHA].items():
            label = self.statistic.label
            metadata.min_p[f"term {term} {label.removeprefix('t ')} {scope}" if term else f"{label} {scope}"] = p

    def iter_peaks(self, evaluation: Evaluation) -> Iterator[Peak]:
        """Yield the peaks of the largest significant clusters outside the controls, for the checks."""
        if self.clusters is None or self.statistic.dimensions:
            return
        if not any((self.columns[name] <= ALPHA).any() for name in ("p_fwe", "p_cluster")):
            return
        clusters = self.clusters.assign(
            region=self.points.reindex(columns=["region"])["region"].to_numpy()[self.clusters["peak"]]
        )
        is_significant = np.fmin(clusters["p_fwe"], self.columns["p_fwe"][clusters["peak"]]) <= ALPHA
        is_target = clusters["region"].isna() | clusters["region"].isin(list(evaluation.target_indices))
        peaks = clusters[is_significant & is_target].nlargest(_MAX_CHECKED_PEAKS, "mass")
        start = 0
        for data, sets in self.domain.iter_feature_sets(evaluation) if len(peaks) else ():
            for row in peaks[peaks["peak"].between(start, start + len(sets) - 1)].itertuples():
                patterns, peak_sets = self.domain.replace_training_samples(evaluation, data, sets)
                description = (
                    f"the peak of cluster {row.cluster} in the {'map' if self.domain.is_map else 'time course'}"
                )
                yield Peak(
                    None if self.domain.is_map else row.region,
                    description,
                    patterns.versions[0],
                    peak_sets[row.peak - start],
                )
            start += len(sets)

    def split_regions(self) -> dict[str, Array]:
        """Return each region's rows of ``scores``."""
        indices = self.points.groupby("region", sort=False).indices
        return {str(region): self.scores[indices[region]] for region in self.points["region"].unique()}


@dataclass(frozen=True)
class SubjectValues:
    """Several subjects' values of one statistic, on common points. They are NaN where a subject lacks a point."""

    statistic: Statistic
    domain: Domain
    points: pd.DataFrame
    observed: pd.DataFrame  # Subjects by points.
    null_readers: Mapping[str, Callable[[], Array]] = field(default_factory=dict)  # Each reads (points, permutations).
    baselines: pd.DataFrame | None = None  # Like `observed`, for a statistic that `has_baseline`.


class ResultBuilder:
    """Tests and corrects batches of scores, for any statistic in any domain, of one subject or of the group."""

    def __init__(self, statistic: Statistic, domain: Domain, points: pd.DataFrame, null_size: int = 0) -> None:
        """``null_size`` permutations are retained for the group's test, unless the domain retains them all."""
        self._result = StatisticResult(statistic, domain, points, np.zeros((0, 1)), {"value": np.empty(len(points))})
        self._is_whole = domain.should_retain_null(statistic)
        self._width = None if self._is_whole else 1 + null_size * (statistic.group_test == "permutation")
        self._tfce_width = 1 + MAP_TFCE_SIZE if null_size and domain.is_map else None
        self._families = domain.get_families(statistic, points)
        self._corrections: dict[int, tuple[Array, Correction]] = {}
        self._overrides: list[tuple[Array, Mapping[str, Array]]] = []

    def add(self, indices: Array, scores: Array, columns: Mapping[str, Array]) -> None:
        """Add the ``scores`` (points, 1 + permutations) and further ``columns`` of the points at ``indices``."""
        result, retained = self._result, scores[:, : self._width]
        if not len(result.scores):
            result.scores = np.empty((len(result.points), retained.shape[1]), float if self._is_whole else np.float32)
        result.scores[indices] = retained
        result.columns["value"][indices] = scores[:, 0]
        self._overrides.append((indices, columns))
        families = np.unique(self._families[indices]).tolist() if result.statistic.alternative else []
        if families and not result.domain.is_map:  # A map's test has the size of the regions'.
            statistic = result.statistic
            magnitudes = np.abs(scores - statistic.chance) if statistic.alternative == "two-sided" else scores
            is_discrete = statistic.group_test == "permutation" and not statistic.is_continuous
            self._set_columns(indices, {"min_p": compute_min_p(magnitudes, is_discrete)})
        for family in families:
            rows = slice(None) if len(families) == 1 else self._families[indices] == family
            self._correct_family(family, indices[rows], scores[rows])

    def build(self) -> StatisticResult:
        """Return the result, once every point has been added. A point whose value is NaN has no other number."""
        columns = self._result.columns
        for indices, overrides in self._overrides:
            self._set_columns(indices, overrides)
        if "p" in columns:
            columns["p_fwe"] = np.maximum(columns["p_fwe"], columns["p"])
        for values in columns.values():
            values[np.isnan(columns["value"])] = np.nan
        return self._result

    def _correct_family(self, family: int, indices: Array, scores: Array) -> None:
        """Add a batch to its family's correction, which is completed and released after the last batch."""
        result, statistic = self._result, self._result.statistic
        is_two_sided = statistic.alternative == "two-sided"
        if family not in self._corrections:
            members = np.flatnonzero(self._families == family)
            adjacency = result.domain.build_adjacency(result.points.iloc[members])
            is_t = statistic.derivation == "covariate"
            self._corrections[family] = (
                members,
                Correction(len(members), adjacency, is_two_sided, is_t, self._tfce_width),
            )
        members, correction = self._corrections[family]
        correction.add(np.searchsorted(members, indices), scores - statistic.chance if is_two_sided else scores)
        if correction.added_count < len(members):
            return
        self._set_columns(members, self._corrections.pop(family)[1].compute_p_values())
        if correction.adjacency is not None:
            self._set_columns(members, {"p_tfce": correction.compute_tfce_p(compute_tfce)})
            membership, clusters = correction.find_clusters()
            p_cluster = np.append(1.0 if scores.shape[1] > 1 else np.nan, clusters["p_fwe"])[membership]
            self._set_columns(members, {"cluster": membership, "p_cluster": p_cluster})
            peaks = members[clusters.pop("peak")]
            clusters = clusters.assign(score=result.columns["value"][peaks], peak=peaks)
            result.clusters = pd.concat([result.clusters, clusters], ignore_index=True)

    def _set_columns(self, indices: Array, columns: Mapping[str, Array]) -> None:
        for name, values in columns.items():
            if name not in self._result.columns:
                self._result.columns[name] = np.full(len(self._families), np.nan)
            self._result.columns[name][indices] = values

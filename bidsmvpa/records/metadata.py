"""A typed record of what ran, from which the methods text and the report are written.

The field names are the keys under ``Facts`` in ``analysis.json``, so they cannot change without a migration.
"""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

SIGN_FLIPS = "the signs of the scores minus chance"
_ALWAYS_STORED = ("space", "grid", "motion", "period", "chance", "permutations")


class MapSummary(TypedDict):
    """One statistic's searchlight map, at one level of its dimensions."""

    key: str  # In `Results.map_values`.
    statistic: str
    label: str
    level: dict[str, str]
    is_tested: bool
    is_signed: bool
    size: int
    significant: int
    clusters: int
    tfce: NotRequired[int]  # The features that are significant by TFCE. Earlier releases had no TFCE.


class TimeSummary(TypedDict):
    """The target regions' time courses, or generalization matrices."""

    times: list[float]  # The first, the last, and their number.
    significant: int
    size: int


class PilotSummary(TypedDict):
    """The pilot study of ``--power``."""

    runs: int
    curves: bool


@dataclass(kw_only=True)
class SampleMetadata:
    """How the samples were estimated. Arrays that the user passes have the defaults."""

    tasks: list[str] = field(default_factory=list)
    space: str | None = None
    grid: str | None = None
    runs: int = 0
    sessions: int = 0
    samples: int = 0
    estimator: str = ""
    unit: str = ""
    whiten: str = ""
    others_modelled: bool = False
    modelled_apart: list[str] = field(default_factory=list)
    confounds: list[str] = field(default_factory=list)
    file_cosines: bool = False
    spikes: bool = False
    motion: float | None = None  # Mean framewise displacement, in mm.
    high_motion: dict[str, float] = field(default_factory=dict)  # By run: the fraction of volumes that moved.
    balanced_until_censored: bool = False
    localised: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    dropped: dict[str, int] = field(default_factory=dict)  # Event counts, by reason.
    lost_features: dict[str, dict[str, int]] = field(default_factory=dict)  # Counts, by region and reason.
    notes: list[str] = field(default_factory=list)
    # With several subjects:
    subjects: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    motions: dict[str, float | None] = field(default_factory=dict)
    averaged: bool = False  # Whether each subject's samples were averaged to one.


@dataclass(kw_only=True)
class Metadata(SampleMetadata):
    """The samples' metadata, with that of the plan, the checks, the further measures and the group."""

    classes: dict[str, int] = field(default_factory=dict)  # Sample counts.
    metric: str = ""
    chance: float = 0.0
    period: float | None = None
    model: str = ""
    cv: str = ""
    folds: int = 0
    mixes_runs: bool = False
    centred: bool = False
    centred_on_equal_classes: bool = False
    rebalanced: bool = False
    equal_weights: bool = False
    one_variance: bool = False
    shared_class: bool = False
    is_transfer: bool = False  # Whether it is a cross-classification. A pooled one was tested by sign flips.
    no_decoding: bool = False  # Whether another measure gave the score. `metric` is then its label.
    tuned: bool = False
    whitened: bool = False
    spheres_whitened: bool = False
    residual_rows: int = 0
    permutations: int = 0
    permuted: str = ""  # A description of the permutation scheme.
    exhaustive: bool = False
    min_p: dict[str, float] = field(default_factory=dict)  # By the description of each test that cannot reach 0.05.
    regions: list[str] = field(default_factory=list)  # The first target regions.
    targets: int = 0
    parcels: int = 0
    sizes: list[int] = field(default_factory=list)  # Of the smallest and the largest target region.
    # From the checks:
    raised: dict[str, list[str]] = field(default_factory=dict)  # Check names, by status.
    alternatives: list[str] = field(default_factory=list)  # The alternative explanations that were tested.
    mean_is_enough: list[str] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    random_draws: int = 0
    # From the domains and measures:
    maps: dict[str, MapSummary] = field(default_factory=dict)
    sphere_size: float | None = None
    timecourse: TimeSummary | None = None
    generalization: TimeSummary | None = None
    times_before: int = 0
    trained_on: str = ""  # As `TimePoints.training`.
    truncated: int = 0  # The samples that the time course left out.
    trial_evidence: str = ""  # What `--relate` took from each trial.
    overlap: list[str] = field(default_factory=list)
    variants: dict[str, Any] | None = None  # `count`, and each choice's values.
    distance: str = "crossnobis"
    distances: dict[str, Any] | None = None  # How RSA ran: `is_fitted`, `is_whitened` and so on. None up to 0.3.0.
    whitened_cosine: bool = False
    cosine_baseline: bool = False  # Whether the group tested it against its mean over permuted models.
    parts: str = ""
    # From the group level:
    pooled: bool = False
    pooled_name: str = ""
    generalization_flipped: bool = False  # Whether the generalization matrix was tested by sign flips.
    pooled_settings: dict[str, Any] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    compared_digests: dict[str, dict[str, str]] = field(default_factory=dict)  # By analysis, then by subject.
    compared_validities: dict[str, dict[str, str]] = field(default_factory=dict)  # By analysis, then by region.
    unverified: list[str] = field(default_factory=list)  # Sentences on the inputs that were absent.
    reports: dict[str, str] = field(default_factory=dict)
    warped: list[str] = field(default_factory=list)  # The subjects whose maps were warped from T1w space.
    resampled: list[str] = field(default_factory=list)  # Those whose maps were on another grid of the template.
    pseudo_values: bool = False  # Whether the contrasts of held-out subjects allowed for their dependence.
    modelled_subjects: int = 0
    robust_errors: bool = False  # Whether the covariates' standard errors are HC3.
    bootstrapped_terms: bool = False  # Whether the covariates were also tested against a residual bootstrap.
    terms_of_maps: dict[str, str] = field(default_factory=dict)
    fit_alternative: str = ""  # The sidedness of the test of RSA fits in regions.
    pilot: PilotSummary | None = None

    @property
    def is_sign_flipped(self) -> bool:
        """Whether the group tested its main score by flipping signs."""
        return self.pooled and (self.is_transfer or self.permuted == SIGN_FLIPS)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields to store. A pooled result omits the unset ones that describe a subject's analysis."""
        unset = (None, False, "") if self.pooled else (None,)
        return {name: value for name, value in vars(self).items() if name in _ALWAYS_STORED or value not in unset}

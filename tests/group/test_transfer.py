"""The group's test of transfer, against SciPy's exact sign-flip test and against planted codes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bidsmvpa
from benchmarks.calibration.nulls import analyse_transfer
from bidsmvpa.analysis.verdict import describe_scores
from bidsmvpa.group.aggregation import aggregate_results
from bidsmvpa.inference.power import Pilot, Projection
from bidsmvpa.io.derivatives.migration import migrate_manifest
from tests.helpers import save_image

pytestmark = pytest.mark.usefixtures("without_slow_checks")
CAVEAT = "Only the group's test can show a shared code."
SHAPE = (4, 3, 2)


def analyse_subjects(count, **options):
    rng = np.random.default_rng(0)
    return {str(index): analyse_transfer(rng, **options) for index in range(count)}


def compute_exact_p(scores):
    effects = np.round(np.array(scores, float) * 48) - 24  # Whole numbers of samples, so that ties are exact.
    options = {"permutation_type": "samples", "alternative": "greater"}
    return stats.permutation_test([effects], np.sum, **options).pvalue


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("scores", {}),
        ("scores", {"permutations": 19}),
        ("robustness", {"robustness": ["model=lda,gnb"], "permutations": 19}),
        ("timecourse", {"time_count": 2, "times": "0:1", "permutations": 19}),
        ("generalization", {"time_count": 2, "times": "0:1", "generalize": True, "is_crossed": False}),
    ],
)
def test_p_equals_the_exact_sign_flip_test(key, options):
    subjects = analyse_subjects(7, **options)
    scores = np.transpose([results.tables[key]["score"] for results in subjects.values()])
    actual = aggregate_results(subjects, 999, 0).tables[key]["p"]
    assert actual.tolist() == pytest.approx(list(map(compute_exact_p, scores)))


@pytest.mark.parametrize(("subject_count", "expected"), [(4, "untestable"), (5, "above_chance")])
def test_a_shared_code_needs_five_subjects(subject_count, expected):
    group = aggregate_results(analyse_subjects(subject_count, is_shared=True, permutations=19), 999, 0)
    assert group.scores["evidence"][0] == expected


def test_a_region_of_four_subjects_is_untestable_in_a_larger_group():
    subjects = analyse_subjects(9, is_shared=True)
    for results in list(subjects.values())[:4]:
        results.tables["scores"] = results.scores.assign(region="b")
    scores = aggregate_results(subjects, 999, 0).scores
    assert dict(zip(scores["region"], scores["evidence"])) == {"a": "above_chance", "b": "untestable"}


@pytest.mark.parametrize("is_crossed", [True, False])
def test_only_transfer_has_the_caveat(is_crossed):
    results = analyse_subjects(1, is_shared=True, is_crossed=is_crossed, permutations=39)["0"]
    assert (CAVEAT in describe_scores(results.scores, results.metadata)[0]) == is_crossed


@pytest.mark.parametrize(("is_pooled", "expected"), [(False, True), (True, False)])
def test_only_subjects_of_earlier_releases_are_marked_as_transfer(is_pooled, expected):
    stored = {"FormatVersion": 2, "ValuesDigest": "", "Files": {}, "Settings": {"train": ["run=1"]}}
    manifest = migrate_manifest({**stored, "Facts": {"pooled": is_pooled, "cv": "run"}}, "mvpa")
    assert manifest["Facts"].get("is_transfer", False) == expected


def test_power_is_that_of_a_t_test_and_zero_with_four_subjects():
    rng = np.random.default_rng(0)
    scores = 0.56 + 0.1 * stats.zscore(rng.standard_normal(2000))
    pilot = Pilot(0.5, True, scores, 0.5, 0.03, 100, 6, 0.05)
    projection = Projection(replace(pilot, is_sign_flip=True), rng)
    expected = stats.nct.sf(stats.t.ppf(0.95, 11), 11, 0.6 * 12**0.5)
    assert projection.estimate_group_power(12, 6)[0] == pytest.approx(expected, abs=0.02)
    assert projection.estimate_group_power(4, 6)[0] == 0


def test_command_tests_regions_and_maps_by_sign_flips_and_says_so(command, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(np.indices((6, 4, 2, 3)).reshape(4, -1).T[:, :3], columns=["subject", "run", "trial_type"])
    table = table.sample(frac=1, random_state=0, ignore_index=True)
    is_front = np.broadcast_to((np.arange(4) < 2)[:, None, None], SHAPE)
    signal = rng.standard_normal((2, *SHAPE))[table["trial_type"]] * is_front
    save_image(tmp_path / "betas.nii", np.moveaxis(signal + rng.standard_normal(signal.shape), 0, -1), np.eye(4))
    table = table.assign(run=table["run"] + 1, path="betas.nii", volume=table.index)
    table.to_csv(tmp_path / "betas.tsv", sep="\t", index=False)
    regions = ["--roi", f"a={save_image(tmp_path / 'a.nii', is_front, np.eye(4))}"]
    regions += ["--control-roi", f"b={save_image(tmp_path / 'b.nii', ~is_front, np.eye(4))}"]
    options = ["--betas", tmp_path / "betas.tsv", "--train", "run<3", "--test", "run>2", "--searchlight", 1]
    command(tmp_path, *options, *regions, "--permutations", 39)
    group = command(tmp_path, "--power", level="group", quick=False, report=True)
    row = group.get_score("a", directory="group")
    assert row["p"] == pytest.approx(1 / 64)
    assert row[["prevalence", "prevalence_low", "n_significant", "p_minimum", "p_majority"]].isna().all()
    maps = [bidsmvpa.load(group.root, subject=str(index)).read_map("stat-score_statmap")[0] for index in range(6)]
    pooled = bidsmvpa.load(group.root)
    assert pooled.read_map("stat-p_statmap")[0] == pytest.approx(list(map(compute_exact_p, np.transpose(maps))))
    assert not pooled.has("stat-prevalence_statmap")
    text = (group.root / "logs/CITATION.md").read_text()
    assert "against 63 group means, each made by flipping the signs" in text
    assert "one permutation drawn" not in text

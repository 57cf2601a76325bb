"""Real BOLD, events, confounds and patterns. Skipped where the data are absent."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat

from bidsmvpa.io.tables.run_tables import read_confounds
from bidsmvpa.simulate.simulation import Simulation
from tests.helpers import as_volumes, edit_tables, find_mask, write_betas


def format_coarse_region(data, name):
    return f"{name}={data}/haxby/derivatives/coarse/sub-1/anat/sub-1_space-individual_desc-{name}_mask.nii.gz"


def test_haxby_slice(data, command):
    arguments = [data / "haxby", "-d", data / "haxby/derivatives/slice"]
    outcome = command(*arguments, quick=False)
    row = outcome.get_score()
    assert row["n_samples"] == 96
    assert row["n_folds"] == 12
    assert row["chance"] == 0.125
    assert row["validity"] == "warn"
    assert row["score"] >= 0.74
    assert row["p"] == pytest.approx(1 / 1001)
    assert outcome.get_check("timing")["status"] == "warn"
    assert outcome.get_check("timing")["estimate"] == -4
    assert command(*arguments, "--onset-shift=-5", "--name", "early").get_score(name="early")["score"] >= 0.86


@pytest.mark.parametrize(
    ("study", "options", "unwhitened_score", "min_score"),
    [
        ("haxby", ["--onset-shift=-4"], 0.917, 0.94),
        ("attention", ["--classes", "left", "right"], 0.868, 0.93),
        ("attention", [], 0.824, 0.82),
    ],
)
def test_whitening_gains_on_real_data(data, command, study, options, unwhitened_score, min_score):
    arguments = [data / study, "-d", data / {"haxby": "haxby/derivatives/slice"}.get(study, study), *options]
    assert command(*arguments).get_score()["score"] >= min_score
    unwhitened = command(*arguments, "--whiten", "none", "--overwrite").get_score()["score"]
    assert unwhitened == pytest.approx(unwhitened_score, abs=0.001)


def test_haxbys_perfect_pairs_survive_correction(data, command):
    outcome = command(data / "haxby", "-d", data / "haxby/derivatives/slice", "--pairwise", quick=False)
    perfect = outcome.read_table("pairwise").query("score == 1")
    assert len(perfect) >= 5
    assert (perfect["p_fwe"] <= 0.05).all()


def test_haxby_gray_decodes_and_outside_does_not(data, command):
    regions = ["--roi", format_coarse_region(data, "gray"), "--control-roi", format_coarse_region(data, "outside")]
    scores = command(data / "haxby", "-d", data / "haxby/derivatives/coarse", *regions, quick=False).read_table(
        "scores"
    )
    assert scores["evidence"].tolist() == ["above_chance", "not_detected", "not_detected"]


def test_haxby_leak_outside_the_brain_is_caught(data, command):
    leaky = [
        "--roi",
        format_coarse_region(data, "outside"),
        "--samples",
        "lss",
        "--cv",
        "kfold:12",
        "--random-runs",
        20,
    ]
    outcome = command(data / "haxby", "-d", data / "haxby/derivatives/coarse", *leaky)
    assert outcome.get_score()["score"] > 0.5
    assert outcome.get_score()["validity"] == "fail"
    assert outcome.get_check("random_runs")["status"] == "fail"
    assert outcome.get_check("random_runs")["estimate"] == pytest.approx(0.47, abs=0.05)


def test_haxby_has_two_derivative_directories(data, command):
    command(data / "haxby").assert_error(64, "slice", "coarse", "-d")


IMAGERY = "--where event_type=stimulus,imagery --train task=perception --test task=imagery"
STUDIES = {
    "ds000233": ("taxonomy", "--task beh tax --item behavior"),
    "ds003965": ("expression", "--task face --item face_id"),
    "ds001246": (
        "category_index",
        f"--session-label perceptionTest01 imageryTest01 {IMAGERY} --model-by event_type --baseline "
        "event_type=rest,inter_rest",
    ),
    "ds002306": ("trial_type", "--task training"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long if name == "ds002306" else ()) for name in STUDIES]
)
def test_real_events_find_a_planted_signal_and_none_in_noise(name, data, command, tmp_path):
    root = shutil.copytree(data / "events" / name, tmp_path / name)
    column, options = STUDIES[name]
    simulation = Simulation(1.0, (6, 8, 6), 10.0, {"ds003965": 0.7, "ds001246": 3.0}.get(name, 2.0), column)
    for path in [root, *root.rglob("*")]:
        path.chmod(0o755)
    simulation.write_description(root)
    for path in sorted(min(root.glob("sub-*")).rglob("*events.tsv")):
        events = pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False).astype(
            {"onset": float, "duration": float}
        )
        if column in events and (name != "ds001246" or "Test01" in path.name):
            if name == "ds001246":
                events = events[events["event_type"].isin(["stimulus", "imagery", "rest"])]
            stem = Path(str(path.relative_to(root)).removesuffix("_events.tsv"))
            simulation.write_run(root / "derivatives/fmriprep", stem, events)
    regions = [f"{region}={find_mask(root, region)}" for region in ("signal", "control")]
    outcome = command(root, "--target", column, *options.split(), "--roi", *regions)
    assert outcome.read_table("scores")["evidence"].tolist()[:2] == ["above_chance", "not_detected"]


@pytest.mark.parametrize(("preset", "min_count"), [("none", 0), ("motion", 6), ("motion24", 24), ("compcor", 14)])
def test_every_generation_of_confounds_loads(preset, min_count, data):
    paths = sorted(data.glob("fmriprep/**/*confounds*.tsv"))
    assert len(paths) == 8
    for path in paths:
        table = pd.read_csv(path, sep="\t")
        confounds = read_confounds(path, [preset], len(table))
        assert len(confounds.names) >= min_count
        assert confounds.has_cosines == (preset == "compcor")
        assert np.isfinite(confounds.regressors).all()
        np.testing.assert_allclose(confounds.regressors[1:], table[list(confounds.names)][1:].to_numpy(float))


def test_all_seven_hands_decode_with_a_prevalence_of_one(data, command, tmp_path):
    mat = loadmat(data / "fingers/data_recipe_finger7T.mat")
    subjects = zip(*(mat[key].ravel() for key in ("Y", "condVec", "partVec")))
    table = write_betas(
        tmp_path, {str(n): (as_volumes(X), y.ravel(), runs.ravel()) for n, (X, y, runs) in enumerate(subjects)}
    )
    assert command(tmp_path, "--betas", table).code == 0
    row = command(tmp_path, level="group").get_score(directory="group")
    assert row["n_significant"] == 7
    assert row["prevalence"] == 1
    assert row["prevalence_low"] > 0.65


def test_the_eeg_example(data):
    results = runpy.run_path(str(Path(__file__).parents[2] / "examples/eeg.py"))["decode_faces"](data / "eeg-n170")
    assert 0.1 < results.times[results.scores.argmax()] < 0.35
    assert results.p_fwe.min() == pytest.approx(1 / 1001)
    assert results.p_cluster[results.times < 0].min() > 0.05
    assert results.checks.set_index("check")["status"]["random_runs"] == "info"


@pytest.mark.parametrize("is_decoded", [False, True])
def test_catch_trials_do_not_cut_haxbys_blocks(data, command, tmp_path, is_decoded):
    bids = shutil.copytree(data / "haxby", tmp_path / "bids", ignore=shutil.ignore_patterns("derivatives"))
    rng = np.random.default_rng(0)

    def add_catch_trials(events):
        catch_rows = [
            rng.choice(rows[1:-1], 2, replace=False) for rows in events.groupby("trial_type").indices.values()
        ]
        return events.assign(trial_type=events["trial_type"].mask(events.index.isin(np.ravel(catch_rows)), "catch"))

    edit_tables(bids.rglob("*events.tsv"), add_catch_trials)
    selection = [] if is_decoded else ["--where", "trial_type!=catch"]
    outcome = command(bids, "-d", data / "haxby/derivatives/slice", "--onset-shift", -5, *selection)
    assert (outcome.read_table("samples")["label"] != "catch").sum() == 96
    assert is_decoded or outcome.get_score()["score"] >= 0.82

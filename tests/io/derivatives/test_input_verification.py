"""The group level pools only results whose inputs are unchanged, and reports the inputs that it cannot verify."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest

import bidsmvpa
from bidsmvpa.io.derivatives.files import compute_checksum
from bidsmvpa.workflows import input_records
from tests.helpers import as_volumes, edit_json, edit_tables, find_mask, save_image, write_betas

EVENTS = "sub-02/func/*run-01_events.tsv"
BOLD = "derivatives/fmriprep/sub-02/func/*run-01*_bold.nii.gz"


def roll_image(path):
    image = nib.load(path)
    save_image(path, np.roll(image.get_fdata(), 1, axis=0), image.affine)


def modify_file(path):
    if path.suffix == ".gz":
        roll_image(path)
    elif path.suffix == ".json":
        edit_json([path], StartTime=1.0)
    else:
        edit_tables([path], lambda table: table[::-1])


def downgrade_manifests(paths, release):
    """Remove the entries that `release` did not write."""
    paths = list(paths)
    input_keys = ("InputStats", "Companions", "BetasRows", "ExclusionRules", "AvailableRuns")
    edit_json(paths, ManifestChecksum=None, ValuesDigest=None, **dict.fromkeys(input_keys))
    if release == "0.2.0":
        edit_json(paths, FormatVersion=1, Inputs=None, SharedInputs=None, Checksums=None)


@pytest.mark.parametrize(
    "pattern",
    [
        EVENTS,
        BOLD,
        "task-objects_bold.json",
        "derivatives/fmriprep/sub-02/func/*run-01*_bold.json",
        "derivatives/fmriprep/sub-02/func/*run-01*_timeseries.tsv",
        "derivatives/fmriprep/sub-02/func/*run-01*_mask.nii.gz",
        "derivatives/masks/*signal_mask.nii.gz",
    ],
)
def test_changed_input_is_refused_by_name(analysed_study, command, pattern):
    modify_file(path := next(analysed_study.glob(pattern)))
    outcome = command(analysed_study, level="group")
    assert outcome.code == 65
    assert f"{path} has changed" in outcome.log


@pytest.mark.parametrize(
    ("name", "expected_code"),
    [
        ("sub-02/sub-02_task-objects_bold.json", 65),
        ("derivatives/fmriprep/task-objects_bold.json", 65),
        ("derivatives/fmriprep/sub-02/func/sub-02_task-objects_run-01_outliers.tsv", 65),
        ("derivatives/fmriprep/sub-02/func/sub-02_task-objects_run-01_desc-confounds_timeseries.json", 65),
        ("task-objects_events.tsv", 0),
        ("task-rest_bold.json", 0),
    ],
)
def test_new_file_is_refused_only_if_it_takes_effect(analysed_study, command, name, expected_code):
    (analysed_study / name).write_text("{}")
    outcome = command(analysed_study, level="group")
    assert outcome.code == expected_code
    assert (name in outcome.log) == bool(expected_code)


def test_events_that_override_inherited_ones_are_refused(analysed_study, command, rerun):
    events_path = next(analysed_study.glob(EVENTS))
    inherited_path = events_path.rename(analysed_study / "task-objects_events.tsv")
    rerun("--overwrite", subject="02")
    shutil.copy(inherited_path, events_path)
    assert f"{events_path} is new" in command(analysed_study, level="group").log


def test_copied_inputs_are_verified(analysed_study, command):
    outcome = command(analysed_study, level="group")
    assert outcome.get_score(directory="group")["n_subjects"] == 3
    assert "not verified" not in outcome.log


def test_images_with_the_recorded_size_and_mtime_are_not_read(analysed_template, monkeypatch):
    read_paths = []
    output_dir = analysed_template / "out"
    monkeypatch.setattr(
        input_records, "compute_checksum", lambda path: read_paths.append(path) or compute_checksum(path)
    )
    input_records.verify_inputs([bidsmvpa.load(output_dir, subject="01")], analysed_template / "bids", output_dir)
    assert {path.suffix for path in read_paths} == {".tsv", ".json"}


def test_dangling_link_is_pooled_and_reported(analysed_study, command):
    (path := next(analysed_study.glob(BOLD))).unlink()
    path.symlink_to("dropped")
    outcome = command(analysed_study, level="group", report=True)
    assert outcome.get_score(directory="group")["n_subjects"] == 3
    assert "The inputs of sub-02 were not verified" in outcome.log
    assert "The inputs of sub-02 were not verified" in (outcome.root / "group_desc-mvpa.html").read_text()


def test_annex_pointer_file_is_pooled_and_reported(analysed_study, command):
    next(analysed_study.glob(BOLD)).write_text("/annex/objects/MD5E-s123--0123456789abcdef.nii.gz\n")
    outcome = command(analysed_study, level="group")
    assert outcome.code == 0
    assert "The inputs of sub-02 were not verified" in outcome.log


def test_new_run_is_refused_but_an_excluded_run_is_not_new(analysed_study, command, rerun):
    rerun("--overwrite", "--exclude", "sub-02_run-02", subject="02")
    assert command(analysed_study, level="group").code == 0
    path = next(analysed_study.glob(BOLD))
    new_path = shutil.copy(path, path.with_name(path.name.replace("run-01", "run-05")))
    assert f"{new_path} is a new run" in command(analysed_study, level="group").log


def test_exclusion_file_is_verified_by_subject(analysed_study, command, rerun, tmp_path):
    (path := tmp_path / "exclusions.txt").write_text("sub-02_run-02\n")
    rerun("--overwrite", "--exclude", path, subject="02")
    path.write_text("sub-02_run-02  # motion\nsub-04\n")
    assert command(analysed_study, level="group").code == 0
    path.write_text("sub-02_run-03\n")
    assert f"{path} has changed" in command(analysed_study, level="group").log


def test_changed_filter_file_is_refused(analysed_study, command, rerun, tmp_path):
    (path := tmp_path / "filter.json").write_text('{"bold": {"task": "objects"}}')
    for subject in ("01", "02"):
        rerun("--name", "filtered", "--bids-filter-file", path, subject=subject)
    path.write_text('{"bold": {"run": [1, 2, 3]}}')
    assert f"{path} has changed" in command(analysed_study, "--name", "filtered", level="group").log


def test_compared_results_are_verified(analysed_study, command, rerun):
    for subject in ("01", "02"):
        rerun("--name", "other", subject=subject)
    modify_file(next(analysed_study.glob(EVENTS)))
    rerun("--overwrite", subject="02")
    assert "sub-02 (--name other) are out of date" in command(analysed_study, "--compare", "other", level="group").log


def test_betas_table_is_verified_by_subject(command, tmp_path):
    volumes = as_volumes(np.random.default_rng(0).standard_normal((12, 5)))
    subjects = dict.fromkeys(("01", "02", "03"), (volumes, ["a", "b"] * 6, np.repeat([1, 2, 3], 4)))
    table_path = write_betas(tmp_path / "betas", {label: subjects[label] for label in ("01", "02")})
    command(tmp_path, "--betas", table_path)
    command(tmp_path, "--betas", write_betas(tmp_path / "betas", subjects), "--participant-label", "03")
    assert command(tmp_path, level="group").get_score(directory="group")["n_subjects"] == 3
    table_path.write_text(table_path.read_text().replace("\ta\n", "\tb\n", 1))
    assert "The results of sub-01 (--name mvpa) are out of date" in command(tmp_path, level="group").log


def test_release_0_3_0_is_verified_without_its_sidecars(analysed_study, command, tmp_path):
    downgrade_manifests(tmp_path.glob("out/sub-*/func/*analysis.json"), "0.3.0")
    outcome = command(analysed_study, level="group")
    assert outcome.code == 0
    assert "no checksums of their sidecars" in outcome.log
    modify_file(next(analysed_study.glob(EVENTS)))
    assert command(analysed_study, level="group").code == 65


@pytest.mark.parametrize("change", ["none", "moved", "enlarged"])
def test_mask_edited_after_release_0_2_0_is_refused(analysed_study, command, rerun, tmp_path, change):
    downgrade_manifests(tmp_path.glob("out/sub-0[12]/func/*analysis.json"), "0.2.0")
    image = nib.load(path := find_mask(analysed_study))
    shifted = np.roll(image.get_fdata(), int(change != "none"), axis=1)
    save_image(path, shifted if change == "moved" else np.maximum(shifted, image.get_fdata()), image.affine)
    rerun("--overwrite", subject="03")
    outcome = command(analysed_study, level="group")
    assert outcome.code == (0 if change == "none" else 65)
    assert ("no checksums of their inputs" if change == "none" else path.name) in outcome.log


def test_shared_checksums_are_compared_when_the_first_subject_has_none(analysed_study, command, tmp_path):
    downgrade_manifests(tmp_path.glob("out/sub-01/func/*analysis.json"), "0.2.0")
    edit_json(tmp_path.glob("out/sub-03/func/*analysis.json"), SharedInputs=[[find_mask(analysed_study).name, "0"]])
    assert f"the content of {find_mask(analysed_study).name}" in command(analysed_study, level="group").log


def test_exclusion_by_release_0_3_0_is_not_missing(analysed_study, command, tmp_path):
    shutil.rmtree(tmp_path / "out/sub-03")
    paths = list(tmp_path.glob("out/sub-*/func/*analysis.json"))
    downgrade_manifests(paths, "0.3.0")
    edit_json(paths, Settings={**json.loads(paths[0].read_text())["Settings"], "exclude": ["sub-03"]})
    outcome = command(analysed_study, level="group")
    assert "excluded sub-03" in outcome.log
    assert "missing" not in outcome.log

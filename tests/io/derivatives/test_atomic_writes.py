"""Reruns keep the user's files, and stored results are identified by their content."""

import shutil
from pathlib import Path

import nibabel as nib
import pytest

from bidsmvpa.io.derivatives.output import list_outputs
from bidsmvpa.runtime import resources
from tests.conftest import PARADIGM, SMALL
from tests.helpers import edit_tables, find_mask, rename_files, save_image

MODEL_TEMPLATE = ",cat,face,house\ncat,0,1,{0}\nface,1,0,2\nhouse,{0},2,0\n"


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template") / "bids"
    SMALL.write(root, PARADIGM, subjects=3, runs=4)
    return root


@pytest.fixture
def bids(study_template, tmp_path):
    return shutil.copytree(study_template, tmp_path / "bids")


def test_rerun_removes_only_recorded_files(bids, command):
    outcome = command(bids, "--participant-label", "01", "--pairwise")
    user_path = outcome.root / "sub-01/func/sub-01_desc-mvpa_figure.png"
    user_path.write_text("user content")
    assert command(bids, "--participant-label", "01", "--overwrite").code == 0
    assert user_path.read_text() == "user content"
    assert not list(outcome.root.rglob("*pairwise*"))


def test_subset_of_subjects_does_not_replace_the_group(bids, command):
    command(bids)
    scores_path = command(bids, level="group").find_path("scores.tsv", directory="group")
    expected = scores_path.read_bytes()
    for selection in (["--participant-label", "01", "02"], ["--exclude", "sub-03"]):
        outcome = command(bids, *selection, level="group")
        assert outcome.code == 73
        assert "sub-03" in outcome.log
        assert scores_path.read_bytes() == expected
    assert (
        command(bids, "--exclude", "03", "--overwrite", level="group").get_score(directory="group")["n_subjects"] == 2
    )


@pytest.mark.parametrize("edited", ["mask", "model"])
def test_a_shared_input_that_changes_is_neither_pooled_nor_rerun(bids, command, tmp_path, edited):
    model = tmp_path / "model.csv"
    model.write_text(MODEL_TEMPLATE.format(3))
    options = ["--roi", f"r={find_mask(bids)}", "--rsa", model]
    command(bids, *options, "--participant-label", "01", "02")
    if edited == "mask":
        image = nib.load(find_mask(bids))
        union = image.get_fdata() + nib.load(find_mask(bids, "control")).get_fdata() > 0
        save_image(find_mask(bids), union, image.affine)
    else:
        model.write_text(MODEL_TEMPLATE.format(0.5))
    name = find_mask(bids).name if edited == "mask" else model.name
    command(bids, *options, "--participant-label", "03")
    pooled = command(bids, level="group")
    rerun = command(bids, *options, "--participant-label", "01")
    assert pooled.code == 65
    assert name in pooled.log
    assert rerun.code == 73
    assert name in rerun.log


@pytest.mark.parametrize("table", ["checks.tsv", "scores.tsv", "null.tsv.gz"])
def test_truncated_table_is_named(bids, command, table):
    path = command(bids).find_path(table, directory="sub-02/func")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:1])[:200])
    outcome = command(bids, level="group")
    assert outcome.code == 65
    assert path.name in outcome.log


@pytest.mark.parametrize("table", ["checks.tsv", "scores.tsv"])
def test_truncated_table_without_checksum_is_named(command, tmp_path, table):
    out = shutil.copytree(Path(__file__).with_name("release_0_2_0"), tmp_path / "old")
    path = sorted(out.rglob(f"sub-*{table}"))[0]
    path.write_bytes(path.read_bytes()[:-20])
    outcome = command(tmp_path, "--name", path.name.split("desc-")[1].split("_")[0], level="group", out=path.parents[2])
    assert outcome.code == 65
    assert path.name in outcome.log


def test_stale_group_report_has_a_notice_until_the_group_is_rerun(bids, command):
    command(bids)
    report = command(bids, level="group", report=True).root / "group_desc-mvpa.html"
    command(bids, "--participant-label", "02")
    assert "out of date" not in report.read_text()
    edit_tables(bids.glob("sub-02/func/*events.tsv"), lambda events: events.assign(onset=events["onset"] + 2))
    command(bids, "--participant-label", "02", "--overwrite")
    assert 'out of date</h3><p class="headline">The results of sub-02' in report.read_text()
    command(bids, level="group", report=True)
    assert "out of date" not in report.read_text()


def test_regions_pool_over_cohorts_but_features_do_not(bids, command):
    for subject, cohort in (("01", 1), ("02", 1), ("03", 2)):
        rename_files(bids.glob(f"derivatives/fmriprep/sub-{subject}/func/*space-*"), "Asym_", f"Asym_cohort-{cohort}_")
    command(bids)
    assert command(bids, level="group").get_score(directory="group")["n_subjects"] == 3
    assert "cohort-2" in command(bids, "--cv", "subject", "--name", "across", level="group").log
    rename_files([find_mask(bids)], "Asym_", "Asym_cohort-2_")
    outcome = command(bids, "--roi", f"r={find_mask(bids)}", "--name", "masked")
    assert outcome.code == 65
    assert [path.parts[-3] for path in outcome.root.rglob("*masked_scores.tsv")] == ["sub-03"]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
    ],
)
def test_memory_limit_is_read_from_the_cgroup(monkeypatch, tmp_path, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{700 * 2**20}\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/elsewhere\n{line}\n")
    monkeypatch.setattr(resources, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    assert resources.get_memory_limit() == 700


def test_copies_of_manifests_are_not_analyses(analysed_study, tmp_path):
    root = tmp_path / "out"
    shutil.copytree(root / "sub-01", root / "sub-01_old")
    (root / "sub-02/func/sub-02_old_desc-mvpa_analysis.json").write_text("{}")
    assert [output.subject for output in list_outputs(root)] == ["01", "02", "03"]

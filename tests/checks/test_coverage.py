"""A region that loses most of its features gets a warning that names the cause."""

import nibabel as nib
import numpy as np
import pytest

from tests.helpers import as_volumes, find_mask, save_image, write_betas

pytestmark = pytest.mark.usefixtures("without_slow_checks")


@pytest.mark.parametrize("cause", ["mask", "nan", "nan without mask"])
def test_loss_across_subjects_names_the_subjects(tmp_path, command, cause):
    rng = np.random.default_rng(0)
    labels = np.arange(8) % 2
    subjects = {}
    for subject, size in {"01": 30, "02": 2, "03": 28, "04": 1, "05": 30}.items():
        X = rng.standard_normal((8, 100))
        X[:, 30 if cause == "mask" else size :] = np.nan
        subjects[subject] = (as_volumes(X), labels, np.arange(8) // 4)
        region = np.arange(100) < (size if cause == "mask" else 30)
        save_image(tmp_path / f"mask{subject}.nii", region[:, None, None], np.eye(4))
    options = ["--betas", write_betas(tmp_path, subjects), "--cv", "subject", "--space", "MNI152NLin2009cAsym"]
    options += [] if cause == "nan without mask" else ["--roi", f"a={tmp_path}/mask{{subject}}.nii"]
    result = command(tmp_path, *options, level="group")
    message = result.get_check("coverage", directory="group")["message"]
    assert "Only 1 of this region's 30 features" in message
    assert "missing in sub-02, sub-04." in message
    assert result.get_score(directory="group")["validity"] == "warn"
    result = command(tmp_path, *options, "--exclude", "sub-02", "sub-04", "--overwrite", level="group")
    assert result.get_score(directory="group")["n_features"] == 28
    assert "coverage" not in set(result.read_table("checks", directory="group")["check"])


@pytest.mark.parametrize("has_roi", [True, False])
def test_loss_within_a_subject_names_the_run(study, command, has_roi):
    region = nib.load(find_mask(study))
    one_voxel = np.zeros(region.shape)
    one_voxel.flat[region.get_fdata().argmax()] = 1
    save_image(next(study.glob("derivatives/fmriprep/sub-01/func/*run-03*brain_mask.nii.gz")), one_voxel, region.affine)
    options = ["--roi", f"a={find_mask(study)}"] if has_roi else []
    result = command(study, *options)
    assert "missing in sub-01_task-objects_run-3." in result.get_check("coverage")["message"]
    assert result.get_score()["validity"] == "warn"
    result = command(study, *options, "--exclude", "sub-01_task-objects_run-3", "--overwrite")
    assert "coverage" not in set(result.read_table("checks")["check"])

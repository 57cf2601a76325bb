"""The outputs of other pipelines and atlases give the same result as the reference study."""

import gzip
import json
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.testing import data_path
from scipy.io import savemat

import bidsmvpa
from bidsmvpa.io.bids.rois import read_label_names
from bidsmvpa.io.images.masks import Labels
from bidsmvpa.io.images.series import Series
from tests.helpers import edit_json, edit_tables, find_mask, read_tsv, rename_files, save_image, write_tsv


def list_bolds(study):
    return sorted(study.rglob("*preproc_bold.nii.gz"))


def select_volumes(study, indices):
    """Trim the preprocessed series and confounds, and write raw images of the original length."""
    for path in list_bolds(study):
        image = nib.load(path)
        raw = study / "sub-01/func" / f"{path.name.split('_space')[0]}_bold.nii.gz"
        save_image(raw, np.zeros((1, 1, 1, image.shape[3])), np.eye(4))
        save_image(path, image.get_fdata()[..., indices], image.affine)
    edit_tables(study.rglob("*timeseries.tsv"), lambda table: table.iloc[indices])


def compute_score(command, study, *options, name="mvpa"):
    return command(study, "--roi", f"r={find_mask(study)}", *options, "--name", name).get_score(name=name)["score"]


def test_halfpipes_cut_volumes_are_allowed_for_and_unexplained_ones_refused(strong_study, command):
    study = strong_study
    select_volumes(study, slice(5, None))
    command(study).assert_error(65, "were acquired", "ScanStart")
    edit_json(study.rglob("*preproc_bold.json"), ScanStart=4.0)
    command(study).assert_error(65, "does not account")
    edit_json(study.rglob("*preproc_bold.json"), ScanStart=10.0)
    rename_files(study.glob("derivatives/fmriprep/*/func/*"), "_desc-", "_setting-plain_desc-")
    recorded = command(study, "--save", "samples")
    edit_json(study.rglob("*preproc_bold.json"), ScanStart=0)
    shifted = command(study, "--save", "samples", "--onset-shift", -10, "--name", "b")
    first, second = (
        nib.load(path).get_fdata()
        for path in (recorded.find_path("betas.nii.gz"), shifted.find_path("betas.nii.gz", "b"))
    )
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_xcp_ds_dummy_scans_and_censored_volumes_are_allowed_for(strong_study, command):
    study = strong_study
    count = nib.load(list_bolds(study)[0]).shape[3]
    censored = np.arange(count - 4) % 5 == 1
    select_volumes(study, 4 + np.flatnonzero(~censored))
    for path in study.rglob("*timeseries.tsv"):
        write_tsv(
            path.with_name(path.name.replace("desc-confounds_timeseries", "outliers")),
            pd.DataFrame({"framewise_displacement": censored * 1}),
        )
        path.unlink()
    rename_files(study.rglob("*desc-preproc*"), "preproc", "denoised")
    actual = compute_score(command, study)
    for path in study.glob("sub-01/func/*bold.nii.gz"):
        path.unlink()
    assert "dummy scans" in command(study, "--name", "b").log
    for path in list(study.rglob("*outliers.tsv")):
        path.unlink()
    edit_json(study.rglob("*denoised_bold.json"), VolumeTiming=(2.0 * (4 + np.flatnonzero(~censored))).tolist())
    assert actual == compute_score(command, study, name="b")
    assert actual > 0.8


def test_xcp_d_without_outliers_file_decodes_the_planted_signal(strong_study, command):
    fmriprep = strong_study / "derivatives/fmriprep"
    xcp_d = shutil.copytree(fmriprep, fmriprep.with_name("xcp_d"))
    for path in list_bolds(xcp_d):
        image = nib.load(path)
        save_image(path, image.get_fdata()[..., 6:], image.affine)
    edit_tables(xcp_d.rglob("*timeseries.tsv"), lambda table: table.iloc[6:])
    rename_files(xcp_d.rglob("*timeseries.tsv"), "desc-confounds_timeseries", "motion")
    rename_files(xcp_d.rglob("*desc-preproc*"), "preproc", "denoised")
    edit_json(xcp_d.rglob("*denoised_bold.json"), SoftwareFilters={"Bandpass filter": {"Low-pass cutoff (Hz)": 0.08}})
    result = command(strong_study, "-d", xcp_d, "--roi", f"r={find_mask(strong_study)}")
    assert result.get_score()["score"] > 0.8
    assert "unfit for task data" in result.log


def test_event_variants_and_uppercase_extensions_change_nothing(study, command):
    expected = compute_score(command, study)
    for path in list(study.rglob("*events.tsv")):
        write_tsv(
            path.with_name(path.name.replace("_events", "_desc-x_events")),
            read_tsv(path).assign(onset=lambda events: events["onset"] + 20),
        )
    rename_files(study.rglob("*.nii.gz"), ".nii.gz", ".NII.GZ")
    mask_path = next(study.rglob("*signal_mask.NII.GZ"))
    assert command(study, "--roi", f"r={mask_path}", "--name", "b").get_score(name="b")["score"] == expected


@pytest.mark.parametrize("affine", [np.eye(4), None])
def test_a_mask_without_an_affine_is_taken_voxel_for_voxel(clean_study, command, tmp_path, affine):
    mask = nib.load(find_mask(clean_study)).get_fdata()
    assert (
        command(clean_study, "--roi", f"r={save_image(tmp_path / 'm.nii', mask, affine)}").get_score()["n_features"]
        == mask.sum()
    )


def test_an_atlas_whose_table_counts_from_zero_keeps_its_names(strong_study, command, tmp_path):
    signal, control = (nib.load(find_mask(strong_study, name)) for name in ("signal", "control"))
    atlas = save_image(tmp_path / "atlas-a_dseg.nii.gz", signal.get_fdata() + 2 * control.get_fdata(), signal.affine)
    table = tmp_path / "atlas-a_dseg.tsv"
    for number, text in enumerate(["index\tname\n0\tsig\n1\tcon", "index\tlabel\n0\tBackground\n1\tsig\n2\tcon"]):
        table.write_text(text)
        actual = command(strong_study, "--atlas", atlas, "--name", number).get_score("sig", name=str(number))
        assert actual["n_features"] == signal.get_fdata().sum()
        assert actual["evidence"] == "above_chance"
    assert "2 different labels" in command(strong_study, "--roi", f"r={atlas}").log
    table.write_text("index\tname\n0\tsig\n1\tcon\n2\tlost")
    assert "off by one" in command(strong_study, "--atlas", atlas).log


def test_a_table_for_both_hemispheres_names_each(tmp_path):
    (tmp_path / "tpl-fsaverage_dseg.tsv").write_text("index\tname\themi\n1\tleft V1\tL\n1\tright V1\tR\n")
    labels = Labels(np.ones(1), np.ones(1, int))
    names = [read_label_names(tmp_path / f"tpl-fsaverage_hemi-{side}_dseg.label.gii", labels, []) for side in "LR"]
    assert names == [{1: "left V1"}, {1: "right V1"}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["scaled+tlrc.HEAD", "example4d+orig.HEAD", "tiny.mnc", "phantom_EPI_asc_CLEAR_2_1.PAR"]
)
def test_other_formats_give_nibabels_values(name):
    series = Series.open([Path(data_path) / name])
    expected = nib.load(Path(data_path) / name).get_fdata().reshape((-1, series.count), order="F").T
    np.testing.assert_allclose(series.read(np.arange(series.space.size)), expected, rtol=1e-5)


def save_as_glmsingle(path, betas):
    if path.suffix == ".npy":
        np.save(path, {"betasmd": betas, "R2": betas[..., 0], "pcnum": np.int64(2), "pcregressors": [betas[0, 0]]})
    elif path.suffix == ".mat":
        savemat(path, {"modelmd": betas})
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["betasmd"] = betas


@pytest.mark.parametrize("suffix", [".npy", ".hdf5", ".mat"])
def test_glmsingle_files_are_read(command, tmp_path, suffix):
    rng = np.random.default_rng(0)
    runs = np.repeat(np.arange(4), 12)
    y = np.concatenate([rng.permutation(12) % 2 for _ in range(4)])
    mask = rng.random((3, 4, 5)) < 0.5
    betas = (rng.standard_normal((3, 4, 5, 48)) + 0.3 * y).astype(np.float32)
    save_as_glmsingle(tmp_path / f"TYPED{suffix}", betas)
    write_tsv(
        tmp_path / "betas.tsv", pd.DataFrame({"path": f"TYPED{suffix}", "subject": "01", "run": runs, "trial_type": y})
    )
    region = save_image(tmp_path / "m.nii", mask, np.diag([2, 2, 2, 1]))
    actual = command(tmp_path, "--betas", tmp_path / "betas.tsv", "--roi", f"r={region}")
    assert actual.get_score()["score"] == pytest.approx(bidsmvpa.decode(betas[mask].T, y, runs, permutations=0).score)
    assert nib.load(actual.find_path("regions.nii.gz")).affine[0, 0] == 2


def test_a_pickle_of_anything_but_arrays_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", {"betasmd": os.getcwd})
    with pytest.raises(bidsmvpa.BidsMvpaError, match="only arrays"):
        Series.open([tmp_path / "a.npy"])


def test_recordings_may_be_named_and_lags_negative(study, command):
    for name, rate in (("sound", 10), ("light", 2)):
        values = "\n".join(map(str, np.random.default_rng(rate).random(90 * rate)))
        (study / f"task-objects_recording-{name}_stim.tsv.gz").write_bytes(gzip.compress(values.encode()))
        sidecar = {"SamplingFrequency": rate, "StartTime": 0, "Columns": [name]}
        (study / f"task-objects_recording-{name}_stim.json").write_text(json.dumps(sidecar))
    kernels = command(
        study, "--encode", "sound", "light", "--lags", "-4:6", "--roi", f"r={find_mask(study)}"
    ).read_table("kernels")
    assert set(kernels["feature"]) == {"sound", "light"}
    assert kernels["lag"].min() == -4


def test_text_as_onsets_is_refused():
    with pytest.raises(bidsmvpa.BidsMvpaError, match="onsets"):
        bidsmvpa.decode(np.eye(8), np.arange(8) % 2, np.arange(8) // 4, onsets=list("abcdefgh"))

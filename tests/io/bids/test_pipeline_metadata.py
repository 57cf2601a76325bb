"""Volume times, confounds and masks of series that are named and described as each pipeline's source writes them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from bidsmvpa.errors import BidsMvpaError, ErrorCollector
from bidsmvpa.io.bids.acquisitions import read_runs
from bidsmvpa.io.bids.study import open_study
from bidsmvpa.io.tables.run_tables import MOTION
from bidsmvpa.options import Settings
from tests.helpers import edit_json, save_image, write_tsv

VOLUME_COUNT = 30
RAW_TIMES = 2.0 * np.arange(VOLUME_COUNT)
DISPLACEMENT = np.where(np.arange(VOLUME_COUNT) == 12, 0.9, 0.1)
SLICE_TIMES = [0.0, 1.0, 0.5, 1.5]
STEM = "sub-01_task-a_run-1"
SUMMARY = f"sub-01/figures/{STEM}_desc-summary_bold.html"
CONFIG = "sub-01/log/20210101/fmriprep.toml"


def write_text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def write_series(root, name, volume_count=VOLUME_COUNT, **sidecar):
    save_image(root / f"sub-01/func/{name}_bold.nii.gz", np.ones((2, 2, 2, volume_count)), np.eye(4))
    return write_text(root / f"sub-01/func/{name}_bold.json", {"RepetitionTime": 2, **sidecar})


def make_confounds():
    motion = np.random.default_rng(0).normal(0, 0.01, (VOLUME_COUNT, 6))
    return pd.DataFrame(motion, columns=MOTION).assign(framewise_displacement=DISPLACEMENT)


def read_scans(root, **options):
    settings = Settings.from_options(derivatives=str(root), **options)
    problems = ErrorCollector()
    study = open_study(root.parents[1], settings.data, settings.trials, ())
    scans = read_runs(study, "01", settings.data, settings.trials, (), problems)
    problems.raise_any()
    return scans


def read_run(root, **options):
    (run,) = read_scans(root, **options).runs
    return run


@pytest.fixture
def fmriprep(tmp_path):
    events = pd.DataFrame({"onset": [10, 30], "duration": 4, "trial_type": ["x", "y"]})
    write_tsv(tmp_path / "task-a_events.tsv", events)
    write_text(tmp_path / "task-a_bold.json", {"RepetitionTime": 2})
    root = tmp_path / "derivatives/fmriprep"
    write_series(root, f"{STEM}_space-T1w_desc-preproc")
    write_tsv(root / f"sub-01/func/{STEM}_desc-confounds_timeseries.tsv", make_confounds())
    return root


@pytest.fixture
def xcp_d(fmriprep):
    """Four dummy scans removed and no censoring, so there is no outliers.tsv."""
    root = fmriprep.with_name("xcp_d")
    write_series(root, f"{STEM}_space-T1w_desc-denoised", VOLUME_COUNT - 4, StartTime=0.5, SoftwareFilters=None)
    write_tsv(root / f"sub-01/func/{STEM}_motion.tsv", make_confounds()[4:])
    return root


@pytest.fixture
def halfpipe(fmriprep):
    """Two dummy scans removed, and every confound multiplied by the grand-mean factor of 17."""
    root = fmriprep.with_name("halfpipe")
    setting = {"GrandMeanScaling": {"Mean": 10000.0}}
    write_series(root, f"{STEM}_setting-s", VOLUME_COUNT - 2, ScanStart=4.0, Setting=setting)
    write_tsv(root / f"sub-01/func/{STEM}_setting-s_desc-confounds_regressors.tsv", 17 * make_confounds()[2:])
    return root


@pytest.fixture
def old_fmriprep(fmriprep):
    write_text(fmriprep / "dataset_description.json", {"GeneratedBy": [{"Name": "fMRIPrep", "Version": "20.2.3"}]})
    edit_json([fmriprep.parents[1] / "task-a_bold.json"], SliceTiming=SLICE_TIMES)
    return fmriprep


def test_xcp_d_dummy_scans_are_inferred_without_outliers_file(xcp_d, fmriprep):
    run = read_run(xcp_d)
    np.testing.assert_allclose(run.times, RAW_TIMES[4:] + 0.5)
    assert run.discarded_volumes == 4
    assert next(fmriprep.rglob("*timeseries.tsv")) in run.sources


def test_xcp_d_is_recognised_by_its_dataset_description(xcp_d):
    write_text(xcp_d / "dataset_description.json", {"GeneratedBy": [{"Name": "xcp_d"}, {"Name": "fMRIPrep"}]})
    for path in list(xcp_d.rglob("*denoised*")):
        path.rename(str(path).replace("desc-denoised", "desc-interpolated"))
    assert read_run(xcp_d).times[0] == 8.5


def test_xcp_d_smoothed_series_takes_the_timing_of_the_unsmoothed(xcp_d):
    write_series(xcp_d, f"{STEM}_space-T1w_desc-denoisedSmoothed", VOLUME_COUNT - 4, FWHM=6)
    next(xcp_d.rglob("*denoised_bold.nii.gz")).unlink()
    assert read_run(xcp_d).times[0] == 8.5


@pytest.mark.parametrize(("shift", "expected"), [(-8.0, 0.5), (-9.0, 0.5), (-1.0, 8.5), (2.0, 8.5)])
def test_xcp_d_dummy_scans_are_not_compensated_twice(xcp_d, shift, expected):
    assert read_run(xcp_d, onset_shift=shift).times[0] == expected


def test_xcp_d_is_refused_if_the_acquired_length_is_unknown(xcp_d, fmriprep):
    shutil.rmtree(fmriprep)
    with pytest.raises(BidsMvpaError, match=r"dummy scans.*ScanStart"):
        read_run(xcp_d)
    edit_json(xcp_d.rglob("*bold.json"), ScanStart=8)
    assert read_run(xcp_d).times[0] == 8.5


@pytest.mark.parametrize("column_suffix", ["", "_hash-1a2b"])
@pytest.mark.parametrize("is_interpolated", [False, True])
def test_xcp_d_motion_rows_follow_censoring(xcp_d, column_suffix, is_interpolated):
    is_outlier = np.arange(VOLUME_COUNT - 4) % 7 == 3
    rows = 4 + np.flatnonzero(~is_outlier | is_interpolated)
    write_series(xcp_d, f"{STEM}_space-T1w_desc-denoised", len(rows))
    write_tsv(xcp_d / f"sub-01/func/{STEM}_motion.tsv", make_confounds()[4:].add_suffix(column_suffix))
    outliers = xcp_d / f"sub-01/func/{STEM}_outliers.tsv"
    write_tsv(outliers, pd.DataFrame({f"framewise_displacement{column_suffix}": is_outlier * 1}))
    run = read_run(xcp_d, censor=0.5)
    np.testing.assert_allclose(run.times, RAW_TIMES[rows])
    np.testing.assert_allclose(run.confounds.motion, make_confounds()[MOTION].to_numpy()[rows])
    assert run.times[list(run.confounds.censored)].tolist() == [24]
    assert {outliers, next(xcp_d.rglob("*motion.tsv"))} <= set(run.sources)


@pytest.mark.parametrize("has_motion_file", [True, False])
def test_censored_xcp_d_series_without_outliers_file_is_refused(xcp_d, has_motion_file):
    write_series(xcp_d, f"{STEM}_space-T1w_desc-denoised", 20, Sources=[f"bids::sub-01/func/{STEM}_outliers.tsv"])
    if not has_motion_file:
        next(xcp_d.rglob("*motion.tsv")).unlink()
    with pytest.raises(BidsMvpaError, match=r"no outliers\.tsv"):
        read_run(xcp_d)


def test_xcp_d_concatenated_series_is_skipped(xcp_d):
    write_series(xcp_d, "sub-01_task-a_space-T1w_desc-denoised", 52)
    write_tsv(xcp_d / "sub-01/func/sub-01_task-a_motion.tsv", pd.concat([make_confounds()[4:]] * 2))
    assert read_run(xcp_d).chunk == "task-a_run-1"


def test_series_without_run_entity_is_kept_for_other_pipelines(fmriprep):
    write_series(fmriprep, "sub-01_task-a_space-T1w_desc-preproc")
    assert len(read_scans(fmriprep, confounds=("none",)).runs) == 2


@pytest.mark.parametrize(
    ("sidecar", "expected"),
    [
        ({"SoftwareFilters": {"Bandpass filter": {"Low-pass cutoff (Hz)": 0.08}}}, True),
        ({"SoftwareFilters": {"Low-pass filter": {"cutoff (Hz)": 0.08}}}, True),
        ({"SoftwareFilters": {"High-pass filter": {"cutoff (Hz)": 0.01}}}, False),
        ({"SoftwareFilters": "n/a"}, False),
        ({"Setting": {"BandpassFilter": {"Type": "frequency_based", "Low": 0.01, "High": 0.1}}}, True),
        ({"Setting": {"BandpassFilter": {"Type": "gaussian", "HighPassWidth": 125, "LowPassWidth": None}}}, False),
    ],
)
def test_low_pass_filter_gets_a_warning(xcp_d, sidecar, expected):
    edit_json(xcp_d.rglob("*bold.json"), **sidecar)
    assert any("unfit for task data" in note for note in read_scans(xcp_d).notes) == expected


def test_halfpipe_displacement_comes_from_fmriprep(halfpipe):
    run = read_run(halfpipe, censor=0.5)
    np.testing.assert_allclose(run.confounds.displacement, DISPLACEMENT[2:])
    assert run.times[list(run.confounds.censored)].tolist() == [24]


def test_halfpipe_scaled_displacement_is_never_read_as_mm(halfpipe, fmriprep):
    shutil.rmtree(fmriprep)
    assert read_run(halfpipe).confounds.displacement is None
    with pytest.raises(BidsMvpaError, match="displacement in mm"):
        read_run(halfpipe, censor=0.5)


def test_halfpipe_filtered_indicator_column_flags_one_volume(halfpipe):
    indicator = 17 * (np.eye(VOLUME_COUNT - 2)[0] - 0.05 * np.cos(np.arange(VOLUME_COUNT - 2) / 9))
    write_tsv(next(halfpipe.rglob("*.tsv")), make_confounds()[2:].assign(non_steady_state_outlier02=indicator))
    assert read_run(halfpipe).confounds.non_steady == (0,)


def test_halfpipe_brain_mask_is_that_of_the_same_setting(halfpipe):
    masks = [halfpipe / f"sub-01/func/{STEM}_setting-{setting}_brain_mask.nii.gz" for setting in "st"]
    for path in masks:
        save_image(path, np.ones((2, 2, 2)), np.eye(4))
    assert read_run(halfpipe).mask == masks[0]


@pytest.mark.parametrize(("is_corrected", "expected"), [(True, 4.75), (False, 4.0)])
def test_halfpipe_slice_timing_comes_from_its_spec(halfpipe, is_corrected, expected):
    edit_json(halfpipe.rglob("*bold.json"), SliceTiming=SLICE_TIMES)
    write_text(halfpipe.parents[1] / "spec.json", {"global_settings": {"slice_timing": is_corrected}})
    assert read_run(halfpipe).times[0] == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (SUMMARY, "<li>Slice timing correction: Applied</li>", 0.75),
        (SUMMARY, "<li>Slice timing correction: Not applied</li>", 0),
        (CONFIG, "[workflow]\nignore = []", 0.75),
        (CONFIG, '[workflow]\nignore = [ "fieldmaps", "slicetiming",]', 0),
        ("logs/CITATION.md", "BOLD runs were slice-time corrected", 0.75),
        ("logs/CITATION.md", "BOLD runs were resampled", 0),
        ("task-a_bold.json", {"SliceTimingCorrected": True}, 0.75),
    ],
)
def test_old_fmriprep_start_time_follows_its_records(old_fmriprep, name, content, expected):
    record = write_text(old_fmriprep / name, content)
    run = read_run(old_fmriprep)
    np.testing.assert_allclose(run.times, RAW_TIMES + expected)
    assert record in run.sources


@pytest.mark.parametrize(
    ("version", "expected"), [("1.5.10", 0.75), ("0+unknown", 0.75), ("20.2.0rc0", 0.75), ("20.2.4", 0), ("23.2.0", 0)]
)
def test_start_time_is_inferred_only_for_old_versions(old_fmriprep, version, expected):
    write_text(old_fmriprep / CONFIG, "ignore = []")
    description = {"PipelineDescription": {"Name": "fMRIPrep", "Version": version}}
    write_text(old_fmriprep / "dataset_description.json", description)
    assert read_run(old_fmriprep).times[0] == expected


def test_run_without_slice_times_is_not_shifted(old_fmriprep):
    write_text(old_fmriprep / "logs/CITATION.md", "BOLD runs were slice-time corrected")
    edit_json([old_fmriprep.parents[1] / "task-a_bold.json"], SliceTiming=None)
    assert read_run(old_fmriprep).times[0] == 0


def test_corrected_run_without_raw_sidecar_is_shifted_by_half_a_tr(old_fmriprep):
    write_text(old_fmriprep / SUMMARY, "Slice timing correction: Applied")
    (old_fmriprep.parents[1] / "task-a_bold.json").unlink()
    assert read_run(old_fmriprep).times[0] == 1


def test_xcp_d_uses_the_records_of_old_fmriprep(old_fmriprep, xcp_d):
    write_text(old_fmriprep / CONFIG, "ignore = []")
    shutil.copy(old_fmriprep / "dataset_description.json", xcp_d)
    edit_json(xcp_d.rglob("*bold.json"), StartTime=None)
    assert read_run(xcp_d).times[0] == 8.75


@pytest.mark.parametrize("configs", [[], ["ignore = []", 'ignore = ["slicetiming"]']])
def test_old_fmriprep_without_consistent_records_is_refused(old_fmriprep, configs):
    for index, config in enumerate(configs):
        write_text(old_fmriprep / f"sub-01/log/{index}/fmriprep.toml", config)
    with pytest.raises(BidsMvpaError, match=r"SliceTimingCorrected.*task-a_bold\.json"):
        read_run(old_fmriprep)
    write_text(old_fmriprep / "task-a_bold.json", {"SliceTimingCorrected": False})
    assert read_run(old_fmriprep).times[0] == 0


def test_half_tr_onset_shift_is_not_applied_twice(old_fmriprep):
    write_text(old_fmriprep / CONFIG, "ignore = []")
    assert read_run(old_fmriprep, onset_shift=-1.0).times[0] == 0
    assert read_run(old_fmriprep, onset_shift=-3.0).times[0] == 0.75

"""Irregular datasets give the clean dataset's predictions, or an error that names the cause."""

import gzip
import json
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import bidsmvpa
from tests.helpers import edit_json, edit_tables, find_mask, read_tsv, rename_files, save_image, write_tsv


def list_events(root):
    return sorted(root.rglob("*events.tsv"))


def list_bolds(root, extension="nii.gz"):
    return sorted(root.rglob(f"*preproc_bold.{extension}"))


def list_confounds(root):
    return sorted(root.rglob("*confounds*.tsv"))


def edit_events_text(root, transform):
    for path in list_events(root):
        path.write_bytes(transform(path.read_text()).encode())


@pytest.fixture(scope="module")
def clean_predictions(clean_study, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    bidsmvpa.run(clean_study, out, roi={"r": find_mask(clean_study)}, permutations=0, random_runs=0)
    return read_tsv(next(out.rglob("*predictions.tsv")))


def unpad_runs(root):
    rename_files(root.glob("derivatives/**/*run-0*"), "run-0", "run-")


def use_old_confounds_suffix(root):
    rename_files(list_confounds(root), "timeseries", "regressors")


def add_phase_images(root):
    for path in list_bolds(root):
        shutil.copy(list_bolds(root)[0], str(path).replace("_space", "_part-phase_space"))
    rename_files(
        [path for path in root.glob("derivatives/fmriprep/**/*space*") if "phase" not in path.name],
        "_space",
        "_part-mag_space",
    )


def nest_fmriprep(root):
    (root / "derivatives/fmriprep").rename(root / "inner")
    (root / "derivatives/fmriprep").mkdir()
    (root / "inner").rename(root / "derivatives/fmriprep/fmriprep")


def add_start_time(root):
    edit_json(list_bolds(root, "json"), StartTime=1.5, SliceTimingCorrected=True)
    edit_tables(list_events(root), lambda table: table.assign(onset=table["onset"] + 1.5))


def use_volume_timing(root):
    edit_json([root / "task-objects_bold.json"], RepetitionTime=None)
    edit_json(
        list_bolds(root, "json"),
        RepetitionTime=None,
        VolumeTiming=list(range(0, 2 * nib.load(list_bolds(root)[0]).shape[3], 2)),
    )


def shuffle_rows(root):
    edit_tables(list_events(root), lambda table: table.sample(frac=1, random_state=0))


def save_as_windows_text(root):
    edit_events_text(root, lambda text: "\ufeff" + text.replace("\n", "\t\r\n\r\n"))


def save_as_spreadsheet(root):
    edit_events_text(
        root,
        lambda text: (
            "My study;;\n;;\n"
            + text.replace("\t", ";").replace(".", ",").replace("onset", "Onset").replace("trial_type", "Trial Type")
        ),
    )


def add_late_and_repeated_events(root):
    edit_tables(list_events(root)[:2], lambda table: pd.concat([table, table[:1], table[:1].assign(onset=200.0)]))


def add_dangling_raw_images(root):
    for path in list_events(root):
        path.with_name(path.name.replace("events.tsv", "bold.nii.gz")).symlink_to("nowhere")


def move_events_to_root(root):
    list_events(root)[0].rename(root / "task-objects_events.tsv")


def add_spaces_and_rest_task(root):
    for path in list_bolds(root):
        for old, new in (("MNI152NLin2009cAsym", "T1w"), ("_space-MNI152NLin2009cAsym", ""), ("objects", "rest")):
            shutil.copy(path, path.with_name(path.name.replace(old, new)))


def copy_bold_to_bids_dir(root):
    shutil.copytree(root / "derivatives/fmriprep/sub-01", root / "sub-01", dirs_exist_ok=True)
    rename_files(root.glob("sub-01/func/*"), "_space-MNI152NLin2009cAsym", "")
    rename_files(root.glob("sub-01/func/*"), "_desc-preproc", "")
    return ["-d", root]


def set_and_override_invalid_tr(root):
    edit_json(list_bolds(root, "json"), RepetitionTime=2000)
    return ["--tr", 2]


def resample_and_flip_mask(root):
    image = nib.load(find_mask(root))
    fine = np.kron(image.get_fdata(), np.ones((8, 8, 8)))
    affine = image.affine @ nib.affines.from_matvec(np.eye(3) / 8, [-3.5 / 8] * 3)
    nib.Nifti1Image(fine, affine).slicer[::-1].to_filename(find_mask(root))


@pytest.mark.parametrize(
    "change",
    [
        unpad_runs,
        use_old_confounds_suffix,
        add_phase_images,
        nest_fmriprep,
        add_start_time,
        use_volume_timing,
        shuffle_rows,
        save_as_windows_text,
        save_as_spreadsheet,
        add_late_and_repeated_events,
        add_dangling_raw_images,
        move_events_to_root,
        add_spaces_and_rest_task,
        copy_bold_to_bids_dir,
        set_and_override_invalid_tr,
        resample_and_flip_mask,
    ],
)
def test_equivalent_dataset_gives_the_same_predictions(change, study, command, clean_predictions):
    (study.parent / "ses-old").mkdir()
    study = study.rename(study.parent / "ses-old/bids")
    options = change(study) or []
    result = command(study, "--roi", f"r={find_mask(study)}", "--permutations", 0, *options)
    pd.testing.assert_frame_equal(result.read_table("predictions"), clean_predictions)
    assert result.read_table("samples")["session"].isna().all()
    assert 0.4 < result.get_score()["score"] < 1  # Between chance and ceiling, so that a parsing error changes it.


def convert_onsets_to_milliseconds(root):
    edit_tables(list_events(root)[2:3], lambda table: table.assign(onset=table["onset"] * 1000))
    return 65, list_events(root)[2], "milliseconds"


def delete_events(root):
    list_events(root)[2].unlink()
    return 66, list_bolds(root)[2], "No events file"


def clear_events(root):
    edit_tables(list_events(root)[2:3], lambda table: table[:0])
    return 65, list_events(root)[2], "no events"


def rename_target_column(root):
    edit_tables(list_events(root)[2:3], lambda table: table.rename(columns={"trial_type": "condition"}))
    return 65, list_events(root)[2], "lacks the column"


def truncate_confounds(root):
    edit_tables(list_confounds(root)[2:3], lambda table: table[:-1])
    return 65, list_confounds(root)[2], "rows"


def insert_missing_confound(root):
    edit_tables(list_confounds(root)[2:3], lambda table: table.assign(rot_x=table["rot_x"].mask(table.index == 9)))
    return 65, list_confounds(root)[2], "Line 11", "rot_x"


def delete_confounds(root):
    list_confounds(root)[2].unlink()
    return 66, list_bolds(root)[2], "no confounds file"


def truncate_image(root):
    list_bolds(root)[2].write_bytes(list_bolds(root)[2].read_bytes()[:-3000])
    return 65, list_bolds(root)[2], "truncated"


def flip_bit(root):
    stored = bytearray(gzip.compress(gzip.decompress(list_bolds(root)[2].read_bytes()), 0))
    stored[9000] ^= 1
    list_bolds(root)[2].write_bytes(stored)
    return 65, list_bolds(root)[2], "corrupt"


def write_oversized_header(root):
    header = nib.load(list_bolds(root)[2]).header
    header.set_data_shape((30000, 30000, 30000, 100))
    header.set_data_offset(352)
    list_bolds(root)[2].write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    return 65, list_bolds(root)[2], "limit"


def make_bold_dangling(root):
    list_bolds(root)[2].unlink()
    (path := list_bolds(root, "json")[2].with_suffix(".nii.gz")).symlink_to("nowhere")
    return 66, path, "datalad get"


def transform_image(path, scale=1.0, shift=0.0):
    image = nib.load(path)
    return save_image(path, image.get_fdata() * scale, nib.affines.from_matvec(np.eye(3), [shift, 0, 0]) @ image.affine)


def clear_mask(root):
    return 65, transform_image(find_mask(root), scale=0), "empty"


def shift_mask(root):
    return 65, transform_image(find_mask(root), shift=500), "elsewhere"


def make_mask_probabilistic(root):
    return 65, save_image(find_mask(root), np.random.default_rng(0).random((8, 10, 8)), np.eye(4)), "Threshold"


def rename_mask_space(root):
    rename_files([find_mask(root)], "2009c", "6")
    return 65, find_mask(root), "MNI152NLin6Asym"


def shift_grid(root):
    return 65, transform_image(list_bolds(root)[2], shift=4), "different grid"


def copy_and_rescale_run(root):
    transform_image(shutil.copy(list_bolds(root)[1], list_bolds(root)[2]), scale=1.5)
    return 65, list_bolds(root)[1], list_bolds(root)[2], "copy"


def add_second_echo(root):
    shutil.copy(list_bolds(root)[0], str(list_bolds(root)[0]).replace("_space", "_echo-2_space"))
    rename_files([path for path in list_bolds(root) if "run-01_space" in path.name], "_space", "_echo-1_space")
    return 64, "echo-1", "echo-2", "--bids-filter-file"


def insert_class_typo(root):
    edit_tables(list_events(root)[2:3], lambda table: table.replace("house", "huose"))
    return 65, list_events(root)[2], "'huose'", "Did you mean 'house'"


def change_class_case(root):
    edit_tables(list_events(root)[2:5], lambda table: table.replace("face", "Face"))
    return 65, list_events(root)[2], "'Face'"


def set_tr_in_milliseconds(root):
    edit_json(list_bolds(root, "json"), RepetitionTime=2000)
    return 65, list_bolds(root, "json")[0], "--tr"


def simulate_minimal_level(root):
    rename_files(list_bolds(root), "preproc_bold", "hmc_boldref")
    return 66, "--level minimal"


def remove_space_entity(root):
    rename_files(root.glob("derivatives/fmriprep/**/*space*"), "_space-MNI152NLin2009cAsym", "")
    return 65, "--space none"


def encode_as_utf16(root):
    list_events(root)[2].write_bytes(list_events(root)[2].read_text().encode("utf-16"))
    return 65, list_events(root)[2], "UTF-8"


@pytest.mark.parametrize(
    "change",
    [
        convert_onsets_to_milliseconds,
        delete_events,
        clear_events,
        rename_target_column,
        truncate_confounds,
        insert_missing_confound,
        delete_confounds,
        truncate_image,
        flip_bit,
        write_oversized_header,
        make_bold_dangling,
        clear_mask,
        shift_mask,
        make_mask_probabilistic,
        rename_mask_space,
        shift_grid,
        copy_and_rescale_run,
        add_second_echo,
        insert_class_typo,
        change_class_case,
        set_tr_in_milliseconds,
        simulate_minimal_level,
        remove_space_entity,
        encode_as_utf16,
    ],
)
def test_invalid_dataset_is_rejected(change, study, command):
    expected = change(study)
    command(study, "--roi", f"r={find_mask(study)}").assert_error(*expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--classes face huose", (64, "Did you mean 'house'")),
        ("--target trialtype", (64, "Did you mean 'trial_type'")),
        ("--roi a=absent.nii.gz", (66, "absent.nii.gz")),
        ("--participant-label 7", (18, "01")),
        ("--task object", (18, "objects")),
        ("--space T1w", (18, "MNI152NLin2009cAsym")),
        ("--where trial_type=dog", (18, "dog")),
        ("--confounds moton", (64, "Did you mean 'motion'")),
        ("--permutation 5", (64, "Did you mean '--permutations'")),
        ("--permutations 1e9", (64, "1,000,000")),
        ("--regress --pairwise", (64, "--regress cannot go with --pairwise")),
        ("--model svm --param alpha=1", (64, "alpha")),
        ("--model os:getcwd", (64, "estimator")),
        ("--train run<6", (64, "--train needs --test")),
        ("--cv subject", (64, "group")),
        ("--mem 200", (64, "--mem")),
    ],
)
def test_invalid_option_is_rejected(options, expected, clean_study, command):
    command(clean_study, *options.split()).assert_error(*expected)


def test_all_errors_are_reported_before_any_image_is_read(study, command):
    truncate_image(study)
    expected = [
        word
        for change in (convert_onsets_to_milliseconds, insert_missing_confound, clear_mask)
        for word in change(study)[1:]
    ]
    result = command(study, "--roi", f"r={find_mask(study)}")
    result.assert_error(65, "3 problems", *expected)
    assert "truncated" not in result.log


def test_report_counts_omitted_data(study, command):
    add_late_and_repeated_events(study)
    edit_tables(
        list_confounds(study), lambda table: table.assign(non_steady_state_outlier00=(table.index == 0).astype(int))
    )
    list_bolds(study)[-1].unlink()
    image = nib.load(list_bolds(study)[0])
    values = image.get_fdata()
    values[4, 5, 4, 7] = np.nan
    save_image(list_bolds(study)[0], values, image.affine)
    report = (command(study, report=True).root / "sub-01_desc-mvpa.html").read_text()
    for phrase in (
        "past the end of their run: 2",
        "repeat another row: 2",
        "Non-steady-state volumes: 10",
        "in some run: 1",
        "run-11",
    ):
        assert phrase in report


def test_sessions_tasks_filters_and_training_on_one_day(study, command):
    for path in [*study.glob("**/sub-01/func/*")]:
        run = int(path.name.split("run-")[1][:2]) - 1
        name = path.name.replace("_task", f"_ses-{run // 6}_task").replace(f"run-{run + 1:02d}", f"run-{run % 6}")
        (directory := path.parents[1] / f"ses-{run // 6}/func").mkdir(parents=True, exist_ok=True)
        path.rename(directory / name.replace("objects", "again" if run == 10 else "objects"))
    command(study).assert_error(64, "again, objects")
    both = command(study, "-t", "objects", "again", "--cv", "session")
    assert both.read_table("samples")["chunk"].nunique() == 11
    assert both.get_score()["n_folds"] == 2
    days = command(study, "--task_id", "objects", "--train", "session=0", "--test", "session=1", "--name", "days")
    assert days.read_table("folds", "days")["side"].value_counts().to_dict() == {"train": 18, "test": 12}
    (study / "filter.json").write_text(json.dumps({"bold": {"task": "objects", "run": [0, 1], "echo": None}}))
    assert (
        command(study, "--bids-filter-file", study / "filter.json", "--name", "few").get_score(name="few")["n_samples"]
        == 12
    )


def test_labels_are_text(study, command):
    edit_tables(list_events(study), lambda table: table.replace({"cat": "None", "face": "01", "house": "1"}))
    assert set(command(study).read_table("samples")["label"]) == {"None", "01", "1"}


def test_labels_of_a_segmentation_and_an_atlas(study, command):
    signal, control = (nib.load(find_mask(study, name)) for name in ("signal", "control"))
    labels = 7 * signal.get_fdata() + 3 * control.get_fdata()
    labels[0, 0, 0] = 9
    save_image(
        study / "derivatives/atlas/sub-01/anat/sub-01_space-MNI152NLin2009cAsym_dseg.nii.gz", labels, signal.affine
    )
    write_tsv(
        study / "derivatives/atlas/dseg.tsv", pd.DataFrame({"index": [7, 9, 3], "name": ["back", "air", "front"]})
    )
    path = study / "derivatives/atlas/sub-{subject}/anat/sub-{subject}_space-MNI152NLin2009cAsym_dseg.nii.gz"
    result = command(study, "--atlas", path, "--roi", f"a={path}:back", "--roi", f"b={path}:3,7")
    scores = result.read_table("scores").set_index("region")
    assert scores.loc["a", "score"] == scores.loc["back", "score"]
    assert scores.loc["back", "score"] > scores.loc["front", "score"]
    assert scores.loc["b", "n_features"] == scores.loc[["back", "front"], "n_features"].sum()
    assert "air" not in scores.index
    assert "air." in result.log
    assert (scores["p_fwe"] >= scores["p"]).all()


def test_saved_samples_give_the_same_score_through_betas(clean_study, command, tmp_path):
    first = command(
        clean_study, "--roi", f"r={find_mask(clean_study)}", "--save", "samples", "patterns", "--whiten", "none"
    )
    table = first.read_table("samples").assign(path=first.find_path("betas.nii.gz"), subject="sub-01", volume=range(33))
    write_tsv(tmp_path / "betas.tsv", table[["path", "subject", "run", "label", "volume"]][::-1])
    second = command(
        clean_study,
        "--betas",
        tmp_path / "betas.tsv",
        "--target",
        "label",
        "--roi",
        f"r={find_mask(clean_study)}",
        "--name",
        "b",
    )
    assert second.get_score(name="b")["score"] == first.get_score()["score"]
    inside = nib.load(find_mask(clean_study)).get_fdata() > 0
    samples, patterns = (
        nib.load(first.find_path(f"{kind}.nii.gz")).get_fdata()[inside] for kind in ("betas", "patterns")
    )
    contrast = samples[:, table["label"] == "cat"].mean(axis=1) - samples.mean(axis=1)
    assert np.corrcoef(patterns[:, 0], contrast)[0, 1] > 0.7
    write_tsv(tmp_path / "betas.tsv", table[["path", "subject", "run", "label"]][1:])
    command(clean_study, "--betas", tmp_path / "betas.tsv", "--target", "label", out=tmp_path / "o").assert_error(
        65, "32 rows", "33 volumes"
    )


def test_integer_and_float_spellings_are_one_value(study, command):
    for number, path in enumerate(list_events(study)):
        edit_tables(
            [path],
            lambda table, dtype=(int, float)[number % 2]: table.assign(
                code=table["trial_type"].str.len().astype(dtype)
            ),
        )
    assert (
        command(study, "--target", "code", "--where", "code!=3").read_table("samples")["label"].tolist().count(4) == 11
    )


def test_a_selection_does_not_silently_miss_another_spelling(study, command):
    change_class_case(study)
    command(study, "--classes", "face", "house").assert_error(65, "'Face'")
    command(study, "--where", "trial_type!=face").assert_error(65, "'Face'")
    assert command(study, "--classes", "face=face,Face", "house").get_score()["n_samples"] == 22


def test_an_event_at_the_very_end_is_not_decoded(study, command):
    end = 2 * nib.load(list_bolds(study)[0]).shape[3] - 2
    edit_tables(list_events(study), lambda table: pd.concat([table, table[:1].assign(onset=end - 2.5)]))
    assert command(study).get_score()["n_samples"] == 33

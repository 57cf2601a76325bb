"""The dataset index lists the same files as pybids' layout, without reading them."""

from pathlib import Path

import pytest
from bids import BIDSLayout, BIDSLayoutIndexer

from bidsmvpa.io.bids.files import DatasetIndex, File

NAMES = [
    "task-a_bold.json",
    "sub-1/sub-1_task-a_events.tsv",
    "sub-1/anat/sub-1_T1w.nii.gz",
    "sub-1/ses-b/func/sub-1_ses-b_task-a_run-01_bold.nii.gz",
]


@pytest.fixture
def root(tmp_path):
    """A dataset of dangling links, below a directory whose name looks like an entity."""
    root = tmp_path / "ses-old/bids"
    for name in [*NAMES, "sub-10/func/sub-10_task-a_bold.nii.gz", "sub-1/dwi/sub-1_dwi.nii.gz", "sub-2/anat/x.nii"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to("absent")
    return root


def test_index_matches_pybids_layout(root):
    layout = BIDSLayout(root, validate=False, indexer=BIDSLayoutIndexer(index_metadata=False))
    expected = {Path(file.path) for file in layout.get(subject=["1", None]) if file.entities["suffix"] != "dwi"}
    assert len(expected) == len(NAMES)
    assert {file.path for file in DatasetIndex(root).list_files("1")} == expected


def test_linked_subject_directory_is_indexed(root, tmp_path):
    (root / "sub-10").symlink_to((root / "sub-10").rename(tmp_path / "moved"))
    index = DatasetIndex(root)
    assert index.subjects == ["1", "2", "10"]
    assert [file.acquisition for file in index.list_functional_files("10")] == ["sub-10_task-a"]


def test_entities_come_from_the_file_name_only(root):
    file = File.from_path(root / "sub-1_run-01_setting-s_space-X_cohort-2_bold.nii.gz")
    assert file.entities == {"subject": "1", "run": "1", "setting": "s", "space": "X", "cohort": "2"}

"""Label tables in the layouts that TemplateFlow and AtlasPack distribute."""

import nibabel as nib
import numpy as np
import pytest

from bidsmvpa.errors import DataError
from bidsmvpa.io.bids.rois import read_label_names
from bidsmvpa.io.images.masks import Labels, load_labels
from bidsmvpa.io.images.series import Series

SPARSE_ZERO_BASED = "index\tname\n0\tLeft A\n1\tRight A\n4\tLeft C\n5\tRight C\n"


def read_names(directory, table, indices, notes=None):
    (directory / "tpl-X_atlas-a_dseg.tsv").write_text(table)
    labels = Labels(np.array(indices), np.array(indices))
    return read_label_names(directory / "tpl-X_res-02_atlas-a_dseg.nii.gz", labels, [] if notes is None else notes)


@pytest.mark.parametrize(
    "table",
    [
        "label\tname\themi\n2\tb\tL\n1\ta\tR\n",
        "index\tlabel\tnetwork_label\n1\ta\tVis\n2\tb\tn/a\n",
        "Index\tAbbreviation\tFull_Name\n1\tx\ta\n2\ty\tb\n",
        "index\tlabel\tname\n1\t7\ta\n2\t8\tb\n",
    ],
)
def test_column_layouts_give_the_same_names(tmp_path, table):
    assert read_names(tmp_path, table, [1, 2]) == {1: "a", 2: "b"}


def test_label_column_alone_is_refused(tmp_path):
    with pytest.raises(DataError, match="index and name"):
        read_names(tmp_path, "label\tcolor\n1\tred\n", [1])


def test_sparse_zero_based_table_keeps_its_hemispheres(tmp_path):
    notes = []
    names = read_names(tmp_path, SPARSE_ZERO_BASED, [1, 2, 3, 4, 5, 6], notes)
    assert names == {1: "Left A", 2: "Right A", 5: "Left C", 6: "Right C"}
    assert notes[-1].endswith("keep their numbers: 3, 4.")


def test_ambiguous_zero_based_table_is_refused_with_both_readings(tmp_path):
    with pytest.raises(DataError, match=r"is 'Left A', add 1 to each index\. Only if label 1 is 'Right A'"):
        read_names(tmp_path, SPARSE_ZERO_BASED, [1, 2, 3])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("1639705\tL\tunknown\n2647065\tL\tbank\n2647065\tL\tcuneus\n", {1: "bank", 2: "cuneus"}),
        ("1\tL\tfirst\n2\tL\tsecond\n", {1: "first", 2: "second"}),
    ],
)
def test_gifti_names_replace_a_table_of_packed_colours(tmp_path, rows, expected):
    image = nib.GiftiImage(darrays=[nib.gifti.GiftiDataArray(np.array([-1, 0, 1, 2, 2], np.int32))])
    for key, name in enumerate(["unknown", "bank", "cuneus"]):
        image.labeltable.labels.append(nib.gifti.GiftiLabel(key))
        image.labeltable.labels[-1].label = name
    path = tmp_path / "tpl-fsaverage_hemi-L_den-10k_atlas-a_dseg.label.gii"
    image.to_filename(path)
    (tmp_path / "tpl-fsaverage_atlas-a_dseg.tsv").write_text(f"index\themi\tname\n{rows}")
    labels = load_labels(path, Series.open([path]).space)
    assert labels.values.tolist() == [0, 0, 1, 2, 2]
    assert read_label_names(path, labels, []) == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [("0\tLateral nuclear group\n1\tB\n", "Lateral nuclear group"), ("0\tClear Label\n1\tA\n2\tB\n", "A")],
)
def test_only_a_background_name_prevents_the_index_shift(tmp_path, rows, expected):
    names = read_names(tmp_path, f"index\tname\n{rows}", [1, 2])
    assert names[1] == expected
    assert names[2] == "B"

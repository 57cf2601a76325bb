"""HDF5 inputs need h5py, which Python 3.15 lacks. No other input does."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nibabel.testing import data_path
from scipy.io import savemat

from bidsmvpa.errors import DataError
from bidsmvpa.io.images.series import Series
from tests.helpers import write_tsv

BETAS = np.random.default_rng(0).normal(size=(2, 3, 4, 8)).astype(np.float32)
MINC2_PATH = Path(data_path) / "minc2_1_scale.mnc"  # A real HDF5 file, which exists without h5py.


@pytest.fixture
def without_h5py(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)


def assert_contains_betas(path):
    actual = Series.open([path]).read(np.arange(24))
    np.testing.assert_array_equal(actual, BETAS.reshape(24, 8, order="F").T)


@pytest.mark.parametrize(("name", "user_block_size"), [("a.hdf5", 0), ("a.h5", 2048), ("a.mat", 512), ("a.mnc", 0)])
def test_hdf5_without_h5py_names_the_file_and_the_remedy(without_h5py, tmp_path, name, user_block_size):
    (tmp_path / name).write_bytes(bytes(user_block_size) + MINC2_PATH.read_bytes())
    with pytest.raises(DataError, match=rf"{name} is an HDF5 file.*with Python 3\.14"):
        Series.open([tmp_path / name])


def test_command_reports_missing_h5py_as_a_data_error(without_h5py, command, tmp_path):
    (tmp_path / "a.hdf5").write_bytes(MINC2_PATH.read_bytes())
    table = pd.DataFrame({"path": "a.hdf5", "subject": "01", "run": [1, 1, 2, 2], "trial_type": ["a", "b"] * 2})
    write_tsv(tmp_path / "betas.tsv", table)
    outcome = command(tmp_path, "--betas", tmp_path / "betas.tsv")
    assert outcome.code == DataError.exit_code
    assert "h5py is not installed" in outcome.log


@pytest.mark.parametrize(
    ("name", "save", "content"),
    [("a.npy", np.save, BETAS), ("a.npy", np.save, {"betasmd": BETAS}), ("a.mat", savemat, {"modelmd": BETAS})],
)
def test_other_glmsingle_formats_are_read_without_h5py(without_h5py, tmp_path, name, save, content):
    save(tmp_path / name, content)
    assert_contains_betas(tmp_path / name)


def test_matlab_v73_is_read_with_reversed_axes(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["modelmd"] = BETAS.T
    assert_contains_betas(tmp_path / "a.mat")

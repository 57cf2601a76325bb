"""Read GLMsingle's native output: betas in a NumPy, HDF5 or MATLAB file, which has no affine."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bidsmvpa.errors import DataError
from bidsmvpa.records import Array

SUFFIXES = (".npy", ".hdf5", ".h5", ".mat")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BETAS_KEYS = ("betasmd", "modelmd")
_ALLOWED_GLOBALS = {"_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer"}


class _ArrayUnpickler(pickle.Unpickler):
    """Loads GLMsingle's pickled dict of arrays, and rejects any other object, which could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in _ALLOWED_GLOBALS:
            raise ValueError(f"it holds a {module}.{name}, and only arrays are read")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


@dataclass(frozen=True)
class StoredBetas:
    """An array proxy of shape (x, y, z, trials), which reads its file on conversion to an array."""

    path: Path

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        betas = np.asarray(_read_betas(self.path), dtype)
        if betas.ndim not in (2, 4) or betas.dtype.kind != "f":
            raise DataError(f"{self.path} holds no betasmd of voxels by trials. Give GLMsingle's TYPEB, C or D file.")
        return betas if betas.ndim == 4 else betas[:, None, None]


def _read_betas(path: Path) -> Any:
    is_matlab = path.suffix.lower() == ".mat"
    with path.open("rb") as stream:
        # HDF5's signature is at offset 0, 512, 1024 and so on. MATLAB's -v7.3 files have it at 512.
        for offset in (0, *(2**exponent for exponent in range(9, path.stat().st_size.bit_length()))):
            stream.seek(offset)
            if stream.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
                import h5py  # It is not installed on Python 3.15.

                with h5py.File(path) as file:
                    betas = np.asarray(_find_betas(file))
                return betas.T if is_matlab else betas  # MATLAB stores its axes in reverse.
        if is_matlab:
            from scipy.io import loadmat

            return _find_betas(loadmat(path, variable_names=_BETAS_KEYS))
        stream.seek(0)
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        if not read_header(stream)[2].hasobject:
            return np.load(path, mmap_mode="r")
        return _find_betas(content) if isinstance(content := _ArrayUnpickler(stream).load().item(), dict) else None


def _find_betas(content: Any) -> Any:
    return next((content[key] for key in _BETAS_KEYS if key in content), None)

"""Helpers that several test files share."""

import json
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from bidsmvpa.api.arrays import make_samples
from bidsmvpa.model_selection import make_plan
from bidsmvpa.options import Method

QUICK = ["--permutations", "49", "--random-runs", "0"]


@dataclass
class CommandResult:
    root: Path
    code: int
    stdout: str
    log: str

    def find_path(self, ending, name="mvpa", directory="sub-*/func"):
        assert self.code == 0, self.log
        (path,) = self.root.glob(
            f"{directory}/*{ending}" if "desc-" in ending else f"{directory}/*desc-{name}_{ending}*"
        )
        return path

    def read_table(self, suffix, name="mvpa", directory="sub-*/func"):
        return read_tsv(self.find_path(f"{suffix}.tsv", name, directory))

    def get_score(self, region=None, **location):
        scores = self.read_table("scores", **location)
        return (scores[scores["region"] == region] if region else scores).iloc[0]

    def get_check(self, check, **location):
        checks = self.read_table("checks", **location)
        return checks[checks["check"] == check].iloc[0]

    def read_map(self, stat, directory="sub-*/func"):
        return nib.load(self.find_path(f"stat-{stat}_desc-mvpa_statmap.nii.gz", directory=directory)).get_fdata()

    def assert_error(self, code, *fragments):
        assert self.code == code, self.log
        for fragment in fragments:
            assert str(fragment) in self.log, self.log
        assert not list(self.root.glob("sub-*/func/*_scores.tsv"))


def read_tsv(path):
    return pd.read_csv(path, sep="\t", keep_default_na=False, na_values="n/a", dtype={"subject": str})


def write_tsv(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


def edit_tables(paths, transform):
    for path in list(paths):
        write_tsv(path, transform(read_tsv(path)))


def edit_json(paths, **changes):
    for path in list(paths):
        content = {**json.loads(path.read_text()), **changes}
        path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def rename_files(paths, old, new):
    for path in list(paths):
        path.rename(path.with_name(path.name.replace(old, new)))


def find_mask(root, name="signal"):
    return next(root.glob(f"derivatives/masks/*desc-{name}_mask.nii.gz"))


def save_image(path, data, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(np.asarray(data, np.float32), affine).to_filename(path)
    return path


def write_betas(directory, subjects, affine=None):
    """`subjects` maps a label to a 4D array, its labels and its runs. Returns the table's path."""
    rows = []
    for subject, (volumes, labels, runs) in subjects.items():
        save_image(directory / f"{subject}.nii", volumes, np.eye(4) if affine is None else affine)
        rows.append(pd.DataFrame({"path": f"{subject}.nii", "subject": subject, "run": runs, "trial_type": labels}))
    write_tsv(directory / "betas.tsv", pd.concat(rows))
    return directory / "betas.tsv"


def as_volumes(X):
    return X.T[:, None, None, :]


def make_array_plan(y, runs, **method):
    """Return the folds and permutations that `decode` uses."""
    return make_plan(make_samples(np.zeros((len(y), 0)), y, runs), Method(**method))

"""Studies on disk for the benchmarks: a ball of noise with a weak pattern for each class, cut into parcels."""

from dataclasses import dataclass, field, replace

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip

from bidsmvpa.simulate import simulation
from bidsmvpa.simulate.simulation import PARADIGMS, Paradigm

TRIALS = replace(PARADIGMS["slow"], classes=("a", "b", "c", "d"), repeats=5)
BLOCKS = replace(PARADIGMS["block"], classes=("a", "b", "c", "d"), repeats=2)


@dataclass(frozen=True)
class Study:
    """The usual one has 8 runs of 20 trials, and a brain of 7,000 voxels with a target and a control of 500."""

    paradigm: Paradigm = field(default=TRIALS)
    runs: int = 8
    shape: tuple = (32, 32, 32)
    voxel: float = 3.0
    parcel: int = 500
    subjects: int = 1
    cifti: bool = False
    has_factors: bool = False  # Whether the events have the columns context, image, angle and size.
    seed: int = 0

    @property
    def affine(self):
        return np.diag([self.voxel] * 3 + [1])

    def make_ball(self, radius):
        axes = np.meshgrid(*(np.linspace(-1, 1, side) for side in self.shape), indexing="ij")
        return np.linalg.norm(axes, axis=0) <= radius

    def write(self, root):
        """The BOLD counts as aligned. `atlas.nii.gz` labels the brain's parcels from 1."""
        rng = np.random.default_rng(self.seed)
        brain = self.make_ball(0.75)
        atlas = np.zeros(self.shape, np.int16)
        atlas[brain] = 1 + np.minimum(np.arange(brain.sum()) // self.parcel, brain.sum() // self.parcel - 1)
        root.mkdir(parents=True)
        nib.Nifti1Image(atlas, self.affine).to_filename(root / "atlas.nii.gz")
        (root / "task-a_bold.json").write_text('{"RepetitionTime": 2}')
        patterns = dict(zip(self.paradigm.classes, rng.standard_normal((len(self.paradigm.classes), self.parcel))))
        for subject in range(1, 1 + self.subjects):
            (directory := root / f"sub-{subject}/func").mkdir(parents=True)
            for run, events in enumerate(self.paradigm.draw_runs(self.runs, rng), 1):
                self._write_run(directory / f"sub-{subject}_task-a_run-{run}", events, patterns, rng)
        return root

    def _write_run(self, stem, events, patterns, rng):
        times = simulation.make_volume_times(events, 2.0)
        extra = {"rating": rng.random(len(events)).round(3), "stimulus": rng.integers(10, size=len(events))}
        if self.has_factors:
            rank = events.groupby("trial_type").cumcount()
            extra |= {"context": np.where(rank % 2, "x", "y"), "image": events["trial_type"] + (rank % 20).astype(str)}
            extra |= {
                "angle": (180 * rng.random(len(events))).round(),
                "size": pd.factorize(events["trial_type"], True)[0],
            }
        events.assign(**extra).to_csv(f"{stem}_events.tsv", sep="\t", index=False)
        motion = pd.DataFrame(
            simulation.simulate_motion(times, rng), columns=[f"{k}_{a}" for k in ("trans", "rot") for a in "xyz"]
        )
        motion.to_csv(f"{stem}_desc-confounds_timeseries.tsv", sep="\t", index=False)

        head, brain = self.make_ball(0.9), self.make_ball(0.75)
        series = 1000 + 10 * simulation.draw_ar_noise(times, 91_282 if self.cifti else head.sum(), 2.0, rng)
        target = np.arange(self.parcel) if self.cifti else np.flatnonzero(brain[head])[: self.parcel]
        series[:, target] += 2 * simulation.simulate_signal(times, events, patterns)
        if self.cifti:
            axes = nib.cifti2.SeriesAxis(0, 2, len(times)), _make_grayordinates()
            nib.Cifti2Image(series, axes).to_filename(f"{stem}_space-fsLR_den-91k_bold.dtseries.nii")
            return
        values = np.zeros((*self.shape, len(times)), np.float32, order="F")
        values[head] = series.T
        with igzip.open(f"{stem}_bold.nii.gz", "wb") as stream:
            stream.write(nib.Nifti1Image(values, self.affine).to_bytes())
        nib.Nifti1Image(brain.astype(np.uint8), self.affine).to_filename(f"{stem}_desc-brain_mask.nii.gz")


def _make_grayordinates():
    """As many vertices and voxels as fsLR has at 91k."""
    axis = nib.cifti2.BrainModelAxis
    subcortex = np.zeros((91, 109, 91), bool)
    subcortex[30:62, 40:72, 20:52].flat[:31_870] = True
    left = axis.from_surface(np.arange(29_696), 32_492, "CortexLeft")
    right = axis.from_surface(np.arange(29_716), 32_492, "CortexRight")
    return left + right + axis.from_mask(subcortex, "ThalamusLeft", np.diag([2, 2, 2, 1]))


MANY_TRIALS = Study(replace(TRIALS, repeats=50, pause=1.0, jitter=2.0))
TWO_MM = Study(replace(PARADIGMS["slow"], repeats=7), shape=(97, 115, 97), voxel=2.0, parcel=580)
"""The grid of MNI152NLin2009cAsym at 2 mm, in runs of about 100 volumes, with 400 parcels."""

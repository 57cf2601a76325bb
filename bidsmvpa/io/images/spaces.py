"""Spaces of features (voxels, vertices or grayordinates), and the serialization of maps in them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from bidsmvpa.errors import DataError
from bidsmvpa.options.settings import NATIVE, NO_SPACE
from bidsmvpa.records import Array

HEMISPHERES = {"L": "CortexLeft", "R": "CortexRight"}


class Space:
    """Features in a fixed order."""

    @property
    def size(self) -> int:
        """The number of features."""
        raise NotImplementedError

    def is_same(self, other: Space) -> bool:
        """Return whether ``other`` has the same features at the same positions."""
        raise NotImplementedError

    def serialize_maps(self, features: Array, values: Array, fill: float) -> Iterator[tuple[str, str, bytes]]:
        """Yield the hemisphere (or ``""``), extension and content of each file that stores ``expand_maps``."""
        raise NotImplementedError

    def expand_maps(self, features: Array, values: Array, fill: float = np.nan, precision: type = np.float32) -> Array:
        """Return (maps, size) values: ``values`` at ``features``, and ``fill`` elsewhere."""
        maps: Array = np.full((len(np.atleast_2d(values)), self.size), fill, precision)
        maps[:, features] = values
        return maps


@dataclass(frozen=True, eq=False)
class Volume(Space):
    """Voxels, in the order of a NIfTI file: the first axis varies fastest."""

    shape: tuple[int, ...]
    affine: Array

    def __str__(self) -> str:
        shape, sizes = (" x ".join(f"{value:.4g}" for value in triple) for triple in (self.shape, self.voxel_sizes))
        return f"{shape} voxels of {sizes} mm from ({', '.join(f'{value:.4g}' for value in self.affine[:3, 3])})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def voxel_sizes(self) -> Array:
        """The voxel's three edge lengths, in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def is_same(self, other: Space) -> bool:
        if not isinstance(other, Volume) or self.shape != other.shape:
            return False
        return np.allclose(self.affine, other.affine, atol=2e-3)

    def to_grid(self, flat: Array) -> Array:
        """Reshape one value per feature to ``shape``."""
        return flat.reshape(self.shape, order="F")

    def to_voxels(self, features: Array) -> Array:
        """Return the (features, 3) voxel indices."""
        return np.column_stack(np.unravel_index(features, self.shape, order="F"))

    def to_image(self, flat: Array) -> nib.Nifti1Image:
        """Return one value per feature as a NIfTI image."""
        image = nib.Nifti1Image(self.to_grid(flat), self.affine)
        image.header.set_xyzt_units("mm")
        return image

    def serialize_maps(self, features: Array, values: Array, fill: float) -> Iterator[tuple[str, str, bytes]]:
        rows = np.atleast_2d(values)
        header = self.to_image(np.zeros(self.size, np.float32)).header
        header.set_data_shape((*self.shape, len(rows)) if len(rows) > 1 else self.shape)
        header.set_data_offset(352)
        with igzip.IGzipFile(fileobj=(buffer := BytesIO()), mode="wb", compresslevel=1, mtime=0) as stream:
            header.write_to(stream)
            for row in rows:  # Hundreds of whole volumes would not fit in memory.
                stream.write(self.expand_maps(features, row, fill).tobytes())
        yield "", ".nii.gz", buffer.getvalue()


@dataclass(frozen=True, eq=False)
class Surface(Space):
    """The vertices of one or two GIFTI hemispheres, left first."""

    counts: dict[str, int]

    def __str__(self) -> str:
        return ", ".join(f"{count} vertices in hemisphere {side}" for side, count in self.counts.items())

    @property
    def size(self) -> int:
        return sum(self.counts.values())

    def is_same(self, other: Space) -> bool:
        return isinstance(other, Surface) and self.counts == other.counts

    def get_hemisphere(self, side: str) -> tuple[Array, Array, int]:
        """Return the features of the hemisphere ``side``, the vertex of each, and its mesh's vertex count."""
        vertices = np.arange(self.counts.get(side, 0))
        return vertices + (self.counts.get("L", 0) if side == "R" else 0), vertices, len(vertices)

    def serialize_maps(self, features: Array, values: Array, fill: float) -> Iterator[tuple[str, str, bytes]]:
        maps = self.expand_maps(features, values, fill)
        for side in self.counts:
            arrays = [nib.gifti.GiftiDataArray(row[self.get_hemisphere(side)[0]]) for row in maps]
            meta = nib.gifti.GiftiMetaData(AnatomicalStructurePrimary=HEMISPHERES[side])
            yield side, ".func.gii", nib.GiftiImage(darrays=arrays, meta=meta).to_bytes()


@dataclass(frozen=True, eq=False)
class Grayordinates(Space):
    """The vertices and voxels of a CIFTI file."""

    axis: Any  # nibabel's BrainModelAxis.

    def __str__(self) -> str:
        return f"{self.size} grayordinates"

    @property
    def size(self) -> int:
        return len(self.axis)

    def is_same(self, other: Space) -> bool:
        if not isinstance(other, Grayordinates) or self.axis.nvertices != other.axis.nvertices:
            return False
        names = ("vertex", "voxel", "name", "affine")  # `BrainModelAxis.__eq__` takes 0.1 s.
        return all(np.array_equal(getattr(self.axis, name), getattr(other.axis, name)) for name in names)

    def get_hemisphere(self, side: str) -> tuple[Array, Array, int]:
        """Return the same as ``Surface.get_hemisphere``."""
        name = self.axis.to_cifti_brain_structure_name(HEMISPHERES[side])
        features = np.flatnonzero((self.axis.name == name) & self.axis.surface_mask)
        return features, self.axis.vertex[features], self.axis.nvertices.get(name, 0)

    def serialize_maps(self, features: Array, values: Array, fill: float) -> Iterator[tuple[str, str, bytes]]:
        maps = self.expand_maps(features, values, fill)
        names = nib.cifti2.ScalarAxis([str(index + 1) for index in range(len(maps))])
        image = nib.Cifti2Image(maps, header=(names, self.axis))
        image.nifti_header.set_intent("ConnDenseScalar")
        yield "", ".dscalar.nii", image.to_bytes()


def validate_same_space(spaces: Mapping[str, Space], labels: Mapping[str, str | None], purpose: str) -> None:
    """Raise unless all subjects have one template space and grid. ``labels`` are their ``space`` entities."""
    advice = f"{purpose} needs a common space: choose a template, such as MNI152NLin2009cAsym, with --space."
    label = next(iter(labels.values()))
    if subject := next((subject for subject in labels if labels[subject] != label), None):
        raise DataError(f"sub-{subject} is in the space {labels[subject]}, and others are in {label}. {advice}")
    if label and label != NO_SPACE and label.split(":")[0] in (*NATIVE, "fsnative"):
        raise DataError(f"The space {label} is specific to each participant. {advice}")
    first, reference = next(iter(spaces.items()))
    for subject, space in spaces.items():
        if not space.is_same(reference):
            raise DataError(f"sub-{subject} is on a different grid ({space}) from sub-{first} ({reference}). {advice}")

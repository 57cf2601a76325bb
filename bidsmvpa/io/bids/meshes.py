"""Load the meshes of surface data: from ``--mesh``, else fMRIPrep's, else nilearn's fsaverage5."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bidsmvpa.errors import UsageError
from bidsmvpa.io.bids.files import DatasetIndex
from bidsmvpa.io.images.geometry import Mesh
from bidsmvpa.io.images.spaces import Grayordinates, Space, Surface
from bidsmvpa.io.tables.text_files import expand_subject


def read_meshes(
    paths: Sequence[str], root: Path | None, subject: str, space: Space, label: str | None
) -> dict[str, Mesh]:
    """Return the mesh of each hemisphere, "L" or "R", that has vertices in ``space``, which is named ``label``."""
    if not isinstance(space, Surface | Grayordinates):
        if paths:
            raise UsageError("--mesh is for surface data, but these are volumes. Choose a surface with --space.")
        return {}
    meshes = {}
    for side, path in zip("LR", paths or (None, None)):
        if count := space.get_hemisphere(side)[2]:
            defaults = _iter_default_meshes(root, subject, side, (label or "fsnative").split(":")[0])
            candidates = [Mesh.from_file(Path(expand_subject(path, subject)))] if path else defaults
            mesh = next((mesh for mesh in candidates if len(mesh.points) == count), None)
            if mesh is None:
                source = f"{path} does not have" if path else f"No midthickness surface of sub-{subject} has"
                raise UsageError(f"{source} the {count} vertices of hemisphere {side}. Pass --mesh LEFT RIGHT that do.")
            meshes[side] = mesh
    return meshes


def _iter_default_meshes(root: Path | None, subject: str, side: str, space: str) -> Iterator[Mesh]:
    files = DatasetIndex(root).list_files(subject) if root else []
    for file in files:
        is_surface = file.suffix == "midthickness" and file.extension.endswith(".gii")
        if is_surface and file.entities.get("hemi") == side and file.entities.get("space", "fsnative") == space:
            yield Mesh.from_file(file.path)
    if space == "fsaverage5":
        from nilearn.datasets import load_fsaverage  # fsaverage5 ships with nilearn: nothing is downloaded.

        surfaces = load_fsaverage("fsaverage5")
        pial, white = (surfaces[kind].parts["left" if side == "L" else "right"] for kind in ("pial", "white_matter"))
        yield Mesh((pial.coordinates + white.coordinates) / 2, pial.faces)

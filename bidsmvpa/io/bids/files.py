"""Index a BIDS dataset's files by their entities, and resolve inheritance among them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from bids.layout import Config, parse_file_entities

from bidsmvpa.errors import DataError, format_list
from bidsmvpa.io.tables.text_files import read_json
from bidsmvpa.options.settings import ACQUISITION, NO_SPACE, make_sort_key

Sidecars = Mapping[str, tuple[Any, Path]]  # For each key, its value and the file that defines it.
VOLUME_EXTENSIONS = (".nii.gz", ".nii")
IMAGE_EXTENSIONS = (*VOLUME_EXTENSIONS, ".func.gii", ".dtseries.nii")
SIDECAR_EXTENSIONS = (".json", ".dtseries.json", ".func.json")
_MERGED_ENTITIES = ("echo", "part", "reconstruction")  # Preprocessing may remove these from a name.
_GENERIC_ENTITIES = ("cohort", "tpl", "space", "hemi", "res", "den", "part")  # Any label is accepted.


@cache
def load_entity_definitions() -> dict[str, Any]:
    """Return pybids' definition of each ``key-label`` entity, by name."""
    entities = {**Config.load("bids").entities, **Config.load("derivatives").entities}
    return {name: entity for name, entity in entities.items() if "-(" in entity.pattern}


def parse_entities(name: str) -> dict[str, str]:
    """Parse a file name. Given a whole path, pybids would take a parent directory ``ses-old`` for a session."""
    parsed = parse_file_entities(f"/{name}", load_entity_definitions().values())
    entities = {key: str(int(label) if key == "run" else label) for key, label in parsed.items()}
    pairs = re.findall(r"(?:^|_)([a-z]+)-([a-zA-Z0-9+]+)", name)  # Pipelines add entities, such as setting-.
    return {key: label for key, label in reversed(pairs) if not _is_standard_key(key)} | entities


@cache
def _is_standard_key(key: str) -> bool:
    return key not in _GENERIC_ENTITIES and bool(parse_file_entities(f"/{key}-1", load_entity_definitions().values()))


@dataclass(frozen=True, eq=False)
class File:
    """A file of a dataset. It may be a dangling link, as under DataLad."""

    path: Path
    suffix: str
    extension: str  # In lower case, from the first dot.

    @classmethod
    def from_path(cls, path: Path) -> File:
        """Split the name of ``path``, without accessing the file."""
        stem, dot, extension = path.name.partition(".")
        return cls(path, re.split(r"[\W_]", stem)[-1], dot + extension.lower())

    @cached_property
    def entities(self) -> dict[str, str]:
        """The label of each entity, by pybids' name."""
        return parse_entities(self.path.name)

    @cached_property
    def acquisition(self) -> str:
        """The name of the acquisition, such as ``sub-02_task-faces_run-3``."""
        return "_".join(f"{key}-{self.entities[name]}" for name, key in ACQUISITION.items() if name in self.entities)

    @property
    def chunk(self) -> str:
        """``acquisition`` without the subject."""
        return self.acquisition.partition("_")[2]

    @property
    def space(self) -> str:
        """The space with its modifiers, in the syntax of ``--space``."""
        modifiers = [f"{key}-{self.entities[key]}" for key in ("cohort", "res", "den") if key in self.entities]
        return ":".join([self.entities.get("space", NO_SPACE), *modifiers])

    @property
    def is_bold(self) -> bool:
        """Whether this is a BOLD image."""
        return self.suffix == "bold" and self.extension in IMAGE_EXTENSIONS

    @property
    def is_events(self) -> bool:
        """Whether this is an events table."""
        return self.suffix == "events" and self.extension == ".tsv"

    def is_inherited_by(self, other: File) -> bool:
        """Whether ``other`` has all of this file's entities, except for merged and variant ones."""
        names = self.entities.keys() - _find_variant_entities(self, other) - (_MERGED_ENTITIES - other.entities.keys())
        return all(other.entities.get(name) == self.entities[name] for name in names)


class DatasetIndex:
    """The files of a raw or derivatives dataset, listed per subject on demand and parsed by pybids.

    ``BIDSLayout`` would cost 25 ms per layout and 0.5 ms per file, for every subject at the group level.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        _, subdirectories, names = next(self.root.walk(follow_symlinks=True), (root, [], []))
        self.subjects = sorted((name[4:] for name in subdirectories if name.startswith("sub-")), key=make_sort_key)
        self.root_files = [File.from_path(self.root / name) for name in sorted(names) if not name.endswith(".html")]

    def list_files(self, subject: str, datatypes: tuple[str, ...] = ("func", "anat")) -> list[File]:
        """Return the files from the root down to the subject's ``datatypes`` directories, in all sessions."""
        paths = []
        for directory, subdirectories, names in (self.root / f"sub-{subject}").walk(follow_symlinks=True):
            sessions = [name for name in subdirectories if name.startswith("ses-") and directory.parent == self.root]
            subdirectories[:] = [] if directory.name in datatypes else {*subdirectories} & {*datatypes, *sessions}
            paths += [directory / name for name in names]
        return [*map(File.from_path, sorted(paths)), *self.root_files]

    def list_functional_files(self, subject: str) -> list[File]:
        """Return the files in the subject's ``func`` directories."""
        return [file for file in self.list_files(subject, ("func",)) if file.path.parent.name == "func"]


def list_subjects(root: Path) -> list[str]:
    """Return the labels of the dataset's subjects in natural order."""
    return DatasetIndex(root).subjects


def _find_variant_entities(file: File, image: File) -> set[str]:
    """Return the entities that distinguish ``file`` within its suffix, which a file of another suffix may lack."""
    unshared = file.entities.keys() - {*image.entities, *ACQUISITION, *_MERGED_ENTITIES, *_GENERIC_ENTITIES}
    return set() if file.suffix == image.suffix else unshared | (file.entities.keys() & {"desc"})


def _rank_specificity(file: File, image: File) -> tuple[int, int, int]:
    """A variant, such as ``desc-x_events.tsv``, ranks below every plain file."""
    return -len(_find_variant_entities(file, image)), len(file.path.parts), len(file.entities)


def find_inherited(files: Iterable[File], image: File, suffix: str, extensions: Sequence[str]) -> list[File]:
    """Return the files that ``image`` inherits from, the most general first."""
    candidates = (file for file in files if file.suffix == suffix and file.extension in extensions)
    inherited = (file for file in candidates if file.path.parent.name != "anat" and file.is_inherited_by(image))
    return sorted(inherited, key=lambda file: _rank_specificity(file, image))


def find_nearest(files: Iterable[File], image: File, suffix: str, extensions: Sequence[str] = (".tsv",)) -> File | None:
    """Return the most specific inherited file. Equally specific files must have the same content."""
    inherited = find_inherited(files, image, suffix, extensions)
    ranks = [_rank_specificity(file, image) for file in inherited]
    tied = [file.path for file, rank in zip(inherited, ranks) if rank == ranks[-1]]
    if len(tied) > 1 and len({path.read_bytes() for path in tied if path.exists()}) > 1:
        raise DataError(f"{format_list(path.name for path in tied)} all apply to {image.path}, and differ. Keep one.")
    return inherited[-1] if inherited else None


def merge_sidecars(files: Iterable[File], image: File) -> Sidecars:
    """Merge the sidecars that ``image`` inherits from the top down."""
    sidecars = find_inherited(files, image, image.suffix, SIDECAR_EXTENSIONS)
    return {key: (value, file.path) for file in sidecars for key, value in read_json(file.path).items()}

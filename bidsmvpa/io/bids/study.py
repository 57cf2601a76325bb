"""Find a study's directory of preprocessed BOLD, its subjects and its tasks."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bidsmvpa.errors import BidsMvpaError, MissingInputError, NothingMatchedError, UsageError, format_hint, format_list
from bidsmvpa.io.bids.files import IMAGE_EXTENSIONS, DatasetIndex, File, list_subjects, load_entity_definitions
from bidsmvpa.io.tables.betas import read_betas
from bidsmvpa.io.tables.exclusions import Exclusions
from bidsmvpa.io.tables.text_files import read_json, read_table
from bidsmvpa.options import DataOptions, TrialOptions
from bidsmvpa.options.settings import ACQUISITION, make_sort_key, strip_entity
from bidsmvpa.options.values import as_list

_BOLD_ENDINGS = tuple(f"_bold{extension}" for extension in IMAGE_EXTENSIONS)


@dataclass(frozen=True)
class Study:
    """The datasets, subjects and tasks of an analysis."""

    bids: Path
    derivatives: Path | None  # None if only events or ``--betas`` are read.
    subjects: tuple[str, ...]
    tasks: tuple[str, ...]
    without_bold: tuple[str, ...] = ()  # Subjects of the raw dataset with nothing to analyse.
    exclusions: Exclusions = field(default_factory=Exclusions)

    @property
    def links(self) -> dict[str, Path]:
        """The roots of the input datasets, by their name in ``DatasetLinks``."""
        return {"raw": self.bids} | ({"preproc": self.derivatives} if self.derivatives else {})

    def iter_values(self, column: str) -> Iterator[list[str]]:
        """Yield the values of an entity or events column file by file, so that a search can stop early."""
        name = column.removeprefix("events.")
        for file in _iter_files(self.links.values()):
            if (column in ACQUISITION or file.is_events) and file.entities.get("task") in self.tasks:
                if column in file.entities:
                    yield [file.entities[column]]
                elif column not in ACQUISITION:
                    with suppress(BidsMvpaError):  # Another subject's invalid file is reported with that subject.
                        yield list(read_table(file.path, ("onset", name))[name].unique())


class BoldFilter:
    """The allowed values of each entity in ``--bids-filter-file``: null means absent, and "*" any value."""

    def __init__(self, path: str | None) -> None:
        queries = read_json(Path(path)) if path else {}
        if not all(isinstance(query, dict) for query in queries.values()):
            raise UsageError(f'{path} must group entities by query, as in {{"bold": {{"session": "1"}}}}.')
        self.rules = {name: as_list(values) for name, values in queries.get("bold", {}).items()}

    def validate_entities(self, files: Sequence[File]) -> None:
        """Raise ``UsageError`` for an entity that neither BIDS nor one of ``files`` has."""
        known = {*load_entity_definitions(), "cohort", "suffix", "extension", "datatype"}
        for name in self.rules:
            if name not in known and name not in (known := known.union(*(file.entities for file in files))):
                raise UsageError(f"--bids-filter-file names the unknown entity {name!r}.{format_hint(name, known)}")

    def is_allowed(self, entity: str, label: str | None) -> bool:
        """Whether the filter accepts ``label``, which is None if the entity is absent."""
        return entity not in self.rules or any(_match_label(entity, label, rule) for rule in self.rules[entity])

    def match_file(self, file: File, entities: Iterable[str] = ()) -> bool:
        """Whether the filter accepts ``file`` in ``entities``, by default in all."""
        labels = {**file.entities, "suffix": "bold", "extension": file.extension, "datatype": "func"}
        return all(self.is_allowed(name, labels.get(name)) for name in entities or self.rules)


def _match_label(entity: str, label: str | None, rule: Any) -> bool:
    if rule is None or label is None:
        return rule is label
    padding = "0" if entity in ("run", "echo") or isinstance(rule, int) else "."
    return strip_entity(entity, str(rule)).lstrip(padding) in ("*", label.lstrip(padding))


def open_study(bids: Path, data: DataOptions, trials: TrialOptions, labels: Sequence[str]) -> Study:
    """Resolve the options against the dataset. ``labels`` are those of ``--participant-label``."""
    for option, path in (("BIDS_DIR", bids), ("--derivatives", None if data.betas else data.derivatives)):
        if path and not Path(path).is_dir():
            raise MissingInputError(f"{option} {path} is not a directory. Check the path, or a container's mount.")
    exclusions = Exclusions.from_options(data.exclude)
    if data.betas:
        table = read_betas(Path(data.betas), trials.target)
        subjects = _select_labels(set(table["subject"]), labels, "--participant-label", data.betas)
        _validate_task_choice(sorted(set(table["task"])), trials, bool(data.task))
        exclusions.validate_matches(list(("sub-" + table["subject"] + "_" + table["chunk"]).unique()), data.betas)
        return Study(bids, None, exclusions.filter_subjects(subjects), data.task, exclusions=exclusions)
    derivatives = None if data.design_only and not data.derivatives else _find_derivatives(bids, data.derivatives)
    root = derivatives or bids
    index = DatasetIndex(root)
    if exclusions.rules:
        names = [f"sub-{subject}" for subject in (*index.subjects, *list_subjects(bids))]
        exclusions.validate_matches(names + [file.path.name for file in _iter_files({bids, root})], bids)
    subjects = exclusions.filter_subjects(_select_labels(index.subjects, labels, "--participant-label", root))
    if exclusions.subjects and not subjects:  # As in a cluster job for an excluded subject.
        return Study(bids, None, (), (), exclusions=exclusions)
    files = [(subject, file) for subject in subjects for file in index.list_functional_files(subject)]
    runs = [(subject, file.entities) for subject, file in files if file.is_bold or (not derivatives and file.is_events)]
    if data.session_label:
        _select_labels({run.get("session", "") for _, run in runs} - {""}, data.session_label, "--session-label", root)
        runs = [(subject, run) for subject, run in runs if run.get("session") in data.session_label]
    tasks = _select_tasks({run["task"] for _, run in runs if "task" in run}, bids, root, subjects, data, trials)
    subjects = subjects if labels else tuple(dict.fromkeys(label for label, run in runs if run.get("task") in tasks))
    without_bold = [] if labels else [subject for subject in list_subjects(bids) if subject not in subjects]
    return Study(bids, derivatives, subjects, tasks, exclusions.filter_subjects(without_bold), exclusions)


def _iter_files(roots: Iterable[Path], subjects: Sequence[str] = ()) -> Iterator[File]:
    """Yield each functional or inheritable file of ``subjects``, by default of all subjects."""
    for index in map(DatasetIndex, roots):
        yield from index.root_files
        for subject in subjects or index.subjects:
            yield from (file for file in index.list_files(subject, ("func",)) if file not in index.root_files)


def _select_labels(available: Collection[str], labels: Sequence[str], option: str, source: object) -> tuple[str, ...]:
    available = sorted(available, key=None if option == "--task" else make_sort_key)
    for label in labels:
        if label not in available:
            choices = f"{format_list(available)}.{format_hint(label, available)}"
            raise NothingMatchedError(f"{option} {label} matches nothing in {source}, which has: {choices}")
    return tuple(label for label in available if not labels or label in labels)


def _select_tasks(
    available: set[str], bids: Path, root: Path, subjects: Sequence[str], data: DataOptions, trials: TrialOptions
) -> tuple[str, ...]:
    """Without ``--task``, prefer the tasks that the filter allows and that have events or a stimulus recording."""
    if not available:
        raise NothingMatchedError(f"{root} has no sub-*/func directory with a task's files. Is it a BIDS fMRI dataset?")
    if data.task:
        return _select_labels(available, data.task, "--task", root)
    bold_filter = BoldFilter(data.bids_filter_file)
    tasks = sorted([task for task in available if bold_filter.is_allowed("task", task)] or available)
    if len(tasks) > 1:
        files = (file for file in _iter_files({bids, root}, subjects) if file.extension in (".tsv", ".tsv.gz"))
        tasks_with_events = {file.entities.get("task") for file in files if file.suffix in ("events", "stim")}
        tasks = [task for task in tasks if task in tasks_with_events] or tasks
    _validate_task_choice(tasks, trials, "task" in bold_filter.rules)
    return tuple(tasks)


def _validate_task_choice(tasks: list[str], trials: TrialOptions, is_selected: bool) -> None:
    if len(tasks) > 1 and not trials.has_condition_on("task") and not is_selected:
        raise UsageError(f"There are several tasks: {format_list(tasks)}. Choose one or more with --task.")


def _has_files(root: Path, endings: tuple[str, ...] = _BOLD_ENDINGS) -> bool:
    index = DatasetIndex(root)
    files = (file for subject in index.subjects for file in index.list_functional_files(subject))
    return any(file.path.name.lower().endswith(endings) for file in files)


def _find_derivatives(bids: Path, option: str | None) -> Path:
    roots = [Path(option)] if option else sorted((bids / "derivatives").glob("*/"))
    roots = [root / "fmriprep" if (root / "fmriprep").is_dir() and not _has_files(root) else root for root in roots]
    usable = list(filter(_has_files, roots))
    if len(usable) > 1:
        raise UsageError(f"Several directories have preprocessed BOLD: {format_list(usable)}. Choose one with -d.")
    if usable:
        return usable[0]
    if minimal := [root for root in roots if _has_files(root, ("_xfm.txt", "_xfm.json", "_boldref.nii.gz"))]:
        raise MissingInputError(
            f"{minimal[0]} has transforms but no preprocessed BOLD, as after fMRIPrep's --level minimal or "
            "resampling. Run fMRIPrep with --level full."
        )
    if not option and _has_files(bids, ("desc-preproc_bold.nii.gz",)):
        raise MissingInputError(
            f"BIDS_DIR {bids} is itself a directory of preprocessed BOLD. Give the raw dataset, which has the events, "
            "as BIDS_DIR, and this directory with -d."
        )
    raise MissingInputError(
        f"There is no preprocessed BOLD in {option or bids / 'derivatives'}. Give fMRIPrep's output with -d PATH, or "
        "BIDS_DIR itself if its runs are already aligned. --design-only needs no images."
    )

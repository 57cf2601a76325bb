"""Select a subject's BOLD series, one per acquisition and all in one space, and check that the runs agree."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from bidsmvpa import errors
from bidsmvpa.errors import DataError, ErrorCollector, MissingInputError, NothingMatchedError, UsageError, format_list
from bidsmvpa.io.bids.files import VOLUME_EXTENSIONS, File
from bidsmvpa.io.bids.pipelines import is_xcp_d_concatenation
from bidsmvpa.io.bids.runs import RunReader
from bidsmvpa.io.bids.study import BoldFilter, Study
from bidsmvpa.io.images.series import Series
from bidsmvpa.options import DataOptions, TrialOptions
from bidsmvpa.options.settings import ACQUISITION, NO_SPACE, make_sort_key, strip_cohort
from bidsmvpa.records import Run


@dataclass(frozen=True)
class Scans:
    """A subject's runs and their images."""

    runs: tuple[Run, ...]
    series: dict[str, Series]  # By chunk; empty if only events are read.
    space: str | None
    notes: tuple[str, ...]
    excluded: tuple[str, ...]


def read_runs(
    study: Study, subject: str, data: DataOptions, trials: TrialOptions, spaces: Sequence[str], problems: ErrorCollector
) -> Scans:
    """Return the valid runs, and collect the other runs' errors in ``problems``. ``spaces`` are those of the masks."""
    reader = RunReader(study, subject, data, trials, problems)
    acquired, images = _select_files(reader)
    if not (images if study.derivatives else acquired):
        directory, tasks = reader.root / f"sub-{subject}", format_list(study.tasks)
        raise NothingMatchedError(f"{directory} has no BOLD of task {tasks} that the selection keeps.")
    names = dict.fromkeys(file.acquisition for file in (*acquired, *images))
    excluded = tuple(filter(study.exclusions.is_excluded, names))
    acquired, images = ([file for file in files if file.acquisition not in excluded] for files in (acquired, images))
    if not (images if study.derivatives else acquired):
        raise NothingMatchedError(f"--exclude leaves no run of sub-{subject}. Exclude that participant whole.")
    runs, series = [], {}
    if study.derivatives:
        images = _select_space(images, data.space, spaces, is_aligned=study.derivatives == study.bids)
        variants_by_chunk = _group_by_chunk(images)
        for chunk, variants in variants_by_chunk.items():
            with problems.collect():
                files = _select_series(variants)
                series[chunk] = Series.open([file.path for file in files])
                runs.append(reader.read_bold_run(files[0], series[chunk]))
        _check_consistency(runs, list(series.values()), data, problems)
        if lost := [file.chunk for file in acquired if file.chunk not in variants_by_chunk]:
            reader.notes.append(f"Left out, since they have no preprocessed BOLD in this space: {format_list(lost)}.")
    else:
        for file in acquired:
            with problems.collect():
                runs.append(reader.read_events_run(file, None))
    notes = tuple(dict.fromkeys(reader.notes))
    return Scans(tuple(_normalise_column_names(runs)), series, images[0].space if series else None, notes, excluded)


def _select_files(reader: RunReader) -> tuple[list[File], list[File]]:
    """Return a file for each raw acquisition, known from its image or else its events, and the preprocessed BOLD."""
    bold_filter, sessions = BoldFilter(reader.data.bids_filter_file), reader.data.session_label
    bold_filter.validate_entities(reader.preprocessed)

    def is_selected(file: File, entities: Iterable[str] = ()) -> bool:
        is_task = file.path.parent.name == "func" and file.entities.get("task") in reader.study.tasks
        is_session = not sessions or file.entities.get("session") in sessions
        return is_task and is_session and bold_filter.match_file(file, entities)

    raw = [file for file in reader.raw if (file.is_bold or file.is_events) and is_selected(file, ACQUISITION)]
    events = [file for file in raw if file.is_events]
    shared = {file for file in events for other in raw if other.chunk != file.chunk and file.is_inherited_by(other)}
    acquired = _group_by_chunk(replace(file, suffix="bold") for file in raw if file not in shared)
    images = [file for file in reader.preprocessed if file.is_bold and is_selected(file)]
    images = [file for file in images if not is_xcp_d_concatenation(file, reader.preprocessed, reader.root)]
    return [variants[0] for variants in acquired.values()], images


def _group_by_chunk(files: Iterable[File]) -> dict[str, list[File]]:
    ordered = sorted(files, key=lambda file: (make_sort_key(file.chunk), file.chunk, file.path.name))
    return {chunk: list(variants) for chunk, variants in groupby(ordered, lambda file: file.chunk)}


def _apply_preferences(files: list[File], *predicates: Callable[[File], bool]) -> list[File]:
    """Filter by each predicate in turn, unless it would leave no file."""
    for predicate in predicates:
        files = list(filter(predicate, files)) or files
    return files


def _match_space(actual: str, expected: str) -> bool:
    """Whether the labels are equal and ``actual`` has every modifier of ``expected``."""
    actual_parts, expected_parts = (space.replace("-0", "-").split(":") for space in (actual, expected))
    return actual_parts[0] == expected_parts[0] and set(expected_parts) <= set(actual_parts)


def _select_space(files: list[File], space: str | None, mask_spaces: Sequence[str], is_aligned: bool) -> list[File]:
    """Return the files in ``space``, or in the preferred space. BOLD needs no space entity if ``is_aligned``."""
    directory = files[0].path.parent
    if space:
        available = sorted({file.space for file in files})
        files = [file for file in files if _match_space(file.space, space)]
        if not files:
            choices = f"{format_list(available)}.{errors.format_hint(space, available)}"
            raise NothingMatchedError(f"--space {space} matches no BOLD in {directory}, which has: {choices}")
        files = _apply_preferences(files, lambda file: file.space == space)
    else:  # HALFpipe's names have a setting and no space.
        files = _apply_preferences(
            [file for file in files if is_aligned or file.entities.keys() & {"space", "setting"}],
            lambda file: file.entities.get("space") in map(strip_cohort, mask_spaces),
            lambda file: any(_match_space(file.space, mask_space) for mask_space in mask_spaces),
            lambda file: file.extension in VOLUME_EXTENSIONS,
            lambda file: file.entities.get("desc") == "preproc",
        )
        if not files:
            raise DataError(
                f"The BOLD in {directory} has no space- entity, so its runs may not be aligned with each other. Run "
                f"fMRIPrep with --output-spaces T1w or a template. If they are aligned, pass --space {NO_SPACE}."
            )
    if len(spaces := sorted({file.space for file in files})) > 1:
        raise UsageError(f"{directory} has BOLD in several spaces: {format_list(spaces)}. Choose one with --space.")
    return _apply_preferences(files, lambda file: file.extension == ".dtseries.nii")


def _select_series(variants: list[File]) -> list[File]:
    """Return one file, or one per hemisphere. Two variants of a scan as two runs would leak the test data."""
    files = _apply_preferences(
        variants,
        lambda file: "echo" not in file.entities,
        lambda file: file.entities.get("part", "mag") == "mag",
        lambda file: file.entities.get("desc") in ("preproc", "denoised"),
        lambda file: "desc" not in file.entities,
    )
    if len({file.entities.get("hemi") for file in files}) < len(files):
        directory, names = files[0].path.parent, format_list(file.path.name for file in files)
        raise UsageError(f"{directory} has several versions of one scan: {names}. Choose with --bids-filter-file.")
    return sorted(files, key=lambda file: file.entities.get("hemi", ""))


def _check_consistency(runs: list[Run], images: list[Series], data: DataOptions, problems: ErrorCollector) -> None:
    """Collect an error for each run that is on another grid than most, or lacks the confounds that others have."""
    grids = [image.space for image in images[:5]]
    reference = max(images[:5], key=lambda image: sum(map(image.space.is_same, grids)), default=None)
    for image in images:
        if reference and not image.space.is_same(reference.space):
            mismatch = f"different grid ({image.space}) from {reference.paths[0].name} ({reference.space})"
            advice = "Use a --space that all runs share, or select runs on one grid."
            problems.errors.append(DataError(f"{image.paths[0]} is on a {mismatch}. {advice}"))
    if not data.confounds and not problems.errors and any(run.confounds.names for run in runs):
        message = "has no confounds file, unlike other runs. Add it, or pass --confounds none."
        problems.errors += [MissingInputError(f"{run.bold[0]} {message}") for run in runs if not run.confounds.names]


def _normalise_column_names(runs: list[Run]) -> Iterator[Run]:
    """Give each events column its first letter case in all runs, unless one file has it in two cases."""
    spellings: dict[str, str] = {}
    for run in runs:
        keys = {name: name.casefold() for name in run.events}
        counts = Counter(keys.values())
        names = {name: spellings.setdefault(key, name) for name, key in keys.items() if counts[key] == 1}
        yield replace(run, events=run.events.rename(columns=names))

"""Infer what a preprocessing pipeline did to a run, and from that the time of each volume."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from bidsmvpa import limits
from bidsmvpa.errors import BidsMvpaError, DataError, MissingInputError
from bidsmvpa.io.bids.files import DatasetIndex, File, Sidecars
from bidsmvpa.io.bids.study import Study
from bidsmvpa.io.images.series import Series
from bidsmvpa.io.tables.text_files import parse_numeric_column, read_json, read_table, read_text
from bidsmvpa.options.values import as_list
from bidsmvpa.records import Array

_DESCRIPTION = "dataset_description.json"
_FIRST_VERSION_WITH_START_TIME = (20, 2, 4)
_MAX_TR = 30.0
_SECONDS_AFTER_LAST_EVENT = 16.0
_ADVICE = (
    'Add "ScanStart" to its sidecar: the seconds that were cut from the start, or 0 if volumes were cut only from the '
    "end or the onsets already allow for it."
)


def _read_generators(root: Path) -> dict[str, str]:
    """Return the version of each pipeline that generated ``root``, by lowercase name."""
    description = read_json(root / _DESCRIPTION) if (root / _DESCRIPTION).is_file() else {}
    entries = [*as_list(description.get("GeneratedBy")), description.get("PipelineDescription")]
    return {str(entry.get("Name")).lower(): str(entry.get("Version")) for entry in entries if isinstance(entry, dict)}


def is_xcp_d(bold: File, root: Path) -> bool:
    """Whether XCP-D wrote ``bold``."""
    return bold.entities.get("desc", "").startswith("denoised") or any("xcp" in name for name in _read_generators(root))


def is_xcp_d_concatenation(bold: File, files: Iterable[File], root: Path) -> bool:
    """Whether XCP-D wrote ``bold`` under the name of another series, without ``run`` and ``dir``."""
    others = (file.entities for file in files if file.suffix == "bold" and file.chunk != bold.chunk)
    reduced = ({name: other[name] for name in other.keys() - {"run", "direction"}} for other in others)
    return bold.entities in reduced and is_xcp_d(bold, root)


def _find_run_files(bold: File, root: Path, datatype: str, pattern: str) -> list[Path]:
    """Return the existing files of the dataset ``root`` that match ``pattern`` and the acquisition of ``bold``."""
    files = DatasetIndex(root).list_files(bold.entities["subject"], (datatype,))
    files = [file for file in files if file.path.match(pattern)]
    return [file.path for file in files if file.acquisition == bold.acquisition and file.path.is_file()]


def find_upstream_confounds(bold: File, root: Path) -> Path | None:
    """Return the run's untrimmed confounds file from a derivatives directory beside ``root``."""
    siblings = sorted(set(root.parent.glob("*/")) - {root})
    paths = [path for other in siblings for path in _find_run_files(bold, other, "func", "*desc-confounds_*.tsv")]
    paths = [path for path in paths if "_setting-" not in path.name]
    return max(paths, key=lambda path: len(read_table(path, ())), default=None)


def _get_mapping(sidecars: Sidecars, key: str) -> dict[str, Any]:
    return sidecars[key][0] if key in sidecars and isinstance(sidecars[key][0], dict) else {}


def has_transformed_confounds(sidecars: Sidecars) -> bool:
    """Whether HALFpipe scaled, filtered or denoised the series, and with it every confound column."""
    steps = ("GrandMeanScaling", "BandpassFilter", "ConfoundsRemoval", "ICAAROMA")
    return any(map(_get_mapping(sidecars, "Setting").get, steps))


def is_low_pass_filtered(sidecars: Sidecars) -> bool:
    """Whether XCP-D or HALFpipe recorded a temporal filter that removes high frequencies."""
    halfpipe_filter = _get_mapping(sidecars, "Setting").get("BandpassFilter") or {}
    xcp_d_filters = _get_mapping(sidecars, "SoftwareFilters").keys() & {"Bandpass filter", "Low-pass filter"}
    return bool(xcp_d_filters or halfpipe_filter.get("High") or halfpipe_filter.get("LowPassWidth"))


def _parse_seconds(sidecars: Sidecars, key: str, ndim: int = 0) -> Array:
    """Return the value of ``key`` as a finite array with ``ndim`` dimensions."""
    value, path = sidecars[key]
    with suppress(TypeError, ValueError):
        if (seconds := np.array(value, float)).ndim == ndim and np.isfinite(seconds).all():
            return seconds
    raise DataError(f"{path} gives {key} as {str(value)[:40]!r}. Write it in seconds, without a unit.")


def compute_volume_times(sidecars: Sidecars, tr: float | None, bold: Path, count: int | None, end: float = 0) -> Array:
    """Return each volume's time in seconds. If ``count`` is None, the run ends shortly after its events' ``end``."""
    start = float(_parse_seconds(sidecars, "StartTime")) if "StartTime" in sidecars else 0.0
    if abs(start) > _MAX_TR:
        raise DataError(f"{sidecars['StartTime'][1]} gives a StartTime of {start:g}. Write it in seconds.")
    if tr is None and "VolumeTiming" in sidecars:
        times = _parse_seconds(sidecars, "VolumeTiming", 1)
        if count not in (None, len(times)) or len(times) < 2 or (np.diff(times) <= 0).any():
            advice = f"It needs one for each volume of {bold.name} ({count}), in ascending order."
            raise DataError(f"{sidecars['VolumeTiming'][1]} lists {len(times)} times in VolumeTiming. {advice}")
        return start + times
    if tr is None:
        if "RepetitionTime" not in sidecars:
            raise DataError(f"No sidecar of {bold} gives a RepetitionTime. Add one, or pass --tr SECONDS.")
        tr = float(_parse_seconds(sidecars, "RepetitionTime"))
        if not 0.01 <= tr <= _MAX_TR:
            path = sidecars["RepetitionTime"][1]
            raise DataError(f"{path} gives a RepetitionTime of {tr:g}. Write it in seconds, or pass --tr SECONDS.")
    count = count or max(int((end + _SECONDS_AFTER_LAST_EVENT) / tr), 1) + 1
    limits.check(count, limits.MAX_VOLUMES, "volumes", bold)
    return start + tr * np.arange(count)


def count_acquired_volumes(raw_images: Iterable[File], upstream_confounds: Path | None) -> int | None:
    """Return the length of the raw image, or else of the confounds of the pipeline that ran first."""
    for file in raw_images:
        with suppress(BidsMvpaError):  # Raw images are often absent, empty or dangling links.
            if (count := Series.open([file.path]).count) > 1:
                return count
    return len(read_table(upstream_confounds, ())) if upstream_confounds else None


def compute_retained_times(
    bold: Path, is_kept: Array, total: int | None, may_be_cut: bool, sidecars: Sidecars, tr: float | None, shift: float
) -> tuple[Array, int]:
    """Return the time of each volume of the series, and how many of the ``total`` acquired volumes were discarded.

    HALFpipe records ``ScanStart``. XCP-D lists the volumes that it censors, which are False in ``is_kept``, and does
    not record its dummy scans (``may_be_cut``), which are therefore all other missing volumes.
    """
    rows = np.flatnonzero(is_kept)
    censored_count = len(is_kept) - len(rows)
    if may_be_cut and total is None and "VolumeTiming" in sidecars:
        total = len(_parse_seconds(sidecars, "VolumeTiming", 1))
    dummy_count = 0 if total is None else total - len(is_kept)
    if may_be_cut and "ScanStart" not in sidecars:
        if total is None or dummy_count < 0:
            raise DataError(f"{bold} may lack dummy scans, and no raw image or confounds file counts them. {_ADVICE}")
        times = compute_volume_times(sidecars, tr, bold, total)
        # --onset-shift may already compensate for the dummy scans, and for up to half a TR of slice timing besides.
        if -0.01 < (times[0] - times[dummy_count] - shift) / (times[1] - times[0]) < 0.6:
            dummy_count = 0
        return times[dummy_count + rows], dummy_count + censored_count
    times = compute_volume_times(sidecars, tr, bold, len(is_kept))
    step = float(np.median(np.diff(times)))
    start = float(_parse_seconds(sidecars, "ScanStart")) if "ScanStart" in sidecars else None
    # Either ScanStart or --onset-shift must account for the missing volumes.
    if dummy_count and start != 0 and abs(dummy_count * step - (start or -shift)) > (0.5 if start else 0.99) * step:
        reason = f"its ScanStart of {start:g} s does not account for that" if start else "there is no ScanStart"
        counts = f"{len(rows)} volumes, but {total} were acquired"
        raise DataError(f"{bold} has {counts}, and {reason}. Every onset could be wrong. {_ADVICE}")
    return (start or 0) + times[rows], round((start or 0) / step) + censored_count


def read_censoring_mask(
    bold: Path, count: int, outliers: Path | None, motion: Path | None, sidecars: Sidecars
) -> Array:
    """For each row of XCP-D's tables, whether the series contains that volume. Outliers may also be interpolated."""
    if not outliers:
        if len(read_table(motion, ())) > count if motion else "outliers.tsv" in str(sidecars.get("Sources")):
            raise MissingInputError(f"{bold} was censored, and no outliers.tsv lists the volumes. Restore that file.")
        return np.ones(count, bool)
    table = read_table(outliers, ())
    is_outlier = parse_numeric_column(table, table.columns[0], outliers) != 0
    if count not in (len(table), (~is_outlier).sum()):
        rows = f"{outliers.name} lists {len(table)}, of which {is_outlier.sum()} are censored"
        raise DataError(f"{bold} has {count} volumes, but {rows}. They must come from the same preprocessing.")
    return np.ones(count, bool) if count == len(table) else ~is_outlier


def infer_start_time(
    bold: File, sidecars: Sidecars, has_raw_sidecar: bool, study: Study, tr: float, shift: float, notes: list[str]
) -> tuple[float, list[Path]]:
    """Return the seconds to add to each volume's time, and the files that determined them."""
    is_corrected, record = sidecars.get("SliceTimingCorrected", (None, None))
    has_slice_times = "SliceTiming" in sidecars and bool(sidecars["SliceTiming"][0])
    if "StartTime" in sidecars or (record and not is_corrected):
        return 0.0, []
    root = study.derivatives or study.bids
    version = tuple(map(int, re.findall(r"\d+", _read_generators(root).get("fmriprep", ""))[:3]))
    if "setting" not in bold.entities and not () < version < _FIRST_VERSION_WITH_START_TIME:
        if is_corrected or (has_slice_times and root != study.bids):
            notes.append(
                "The sidecars give no StartTime, so volume i is taken to be at i x TR. If slice timing was corrected "
                "to mid-acquisition, pass minus half a TR as --onset-shift."
            )
        return 0.0, []
    if abs(shift + tr / 2) < tr / 10:
        notes.append("--onset-shift is taken to compensate for slice timing, so no StartTime was inferred.")
        return 0.0, []
    if not record:
        is_corrected, record = _read_correction_record(bold, root, has_slice_times, has_raw_sidecar)
    if not record and has_slice_times:
        raise DataError(
            f"The pipeline of {root} writes no StartTime, and its reports and logs are absent or inconsistent, so "
            f'onsets may be half a TR off. Write {{"SliceTimingCorrected": true}}, or false, to '
            f"{root / f'task-{bold.entities["task"]}_bold.json'}. If it is true, --onset-shift={-tr / 2:g} also works."
        )
    sources = [path for path in (root / _DESCRIPTION, record) if path and path.is_file()]
    if not (record and is_corrected):
        return 0.0, sources
    # By default, AFNI's 3dTshift interpolates every slice to the mean of the slice times.
    start_time = float(_parse_seconds(sidecars, "SliceTiming", 1).mean()) if has_slice_times else tr / 2
    if not 0 <= start_time <= tr:
        raise DataError(f"{sidecars['SliceTiming'][1]} gives SliceTiming beyond the TR, {tr:g} s. Write it in seconds.")
    notes.append(f"The pipeline corrected slice timing and wrote no StartTime, so {start_time:.3g} s was used.")
    return start_time, sources


def _read_correction_record(
    bold: File, root: Path, has_slice_times: bool, has_raw_sidecar: bool
) -> tuple[bool, Path | None]:
    """Return whether the run was corrected and the most specific file that says so; None if there is no such file."""
    is_halfpipe = "setting" in bold.entities
    fmriprep = root.parent / "fmriprep" if is_halfpipe or is_xcp_d(bold, root) else root
    # Each record type: its files, a pattern, and whether a match means that the run was corrected.
    summaries = _find_run_files(bold, fmriprep, "figures", "*desc-summary_bold.html")
    records = [(summaries, "Slice timing correction: Applied", True)]
    if has_slice_times:  # A run without SliceTiming is skipped, whatever the configuration.
        records.append(([root.parent.parent / "spec.json"] if is_halfpipe else [], r'"slice_timing":\s*true', True))
        configs = sorted(fmriprep.glob(f"sub-{bold.entities['subject']}/log/*/fmriprep.toml"))
        records.append((configs, "[\"']slicetiming[\"']", False))
    if has_slice_times or not has_raw_sidecar:
        records.append(([fmriprep / "logs/CITATION.md"], r"slice-time\s+corrected", True))
    for paths, pattern, means_corrected in records:
        matches = {bool(re.search(pattern, read_text(path))): path for path in paths if path.is_file()}
        if matches:
            is_match, path = matches.popitem()
            return (False, None) if matches else (is_match == means_corrected, path)
    return False, None

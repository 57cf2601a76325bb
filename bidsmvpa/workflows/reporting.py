"""Write the reports and the methods text, from stored results alone."""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from bidsmvpa.analysis.study import StudyTable, tabulate_study
from bidsmvpa.errors import DataError, MissingInputError, UsageError, format_list
from bidsmvpa.io.derivatives.descriptions import COLUMNS, STUDY_COLUMNS
from bidsmvpa.io.derivatives.directory import format_bids_uri
from bidsmvpa.io.derivatives.discovery import select_outputs
from bidsmvpa.io.derivatives.files import lock_output, serialize_json, serialize_table
from bidsmvpa.io.derivatives.migration import verify_completeness
from bidsmvpa.io.derivatives.output import ChecksumIndex, Output, list_excluded_subjects, list_outputs
from bidsmvpa.io.derivatives.reruns import find_changed_subjects, get_pooled_digests, normalise_settings
from bidsmvpa.io.derivatives.study_record import read_study_record
from bidsmvpa.io.results import Results, format_subjects
from bidsmvpa.options import Options, format_flag
from bidsmvpa.report.navigation import update_navigation
from bidsmvpa.report.study import describe_study, render_index
from bidsmvpa.report.text.methods import find_group_members, render_citation_files

log = logging.getLogger("bidsmvpa")


def make_reporter(options: Options) -> Callable[[Output], Results] | None:
    """Return the function that writes a stored analysis's report, or None with ``--no-report``."""
    return None if options.job.no_report else partial(_write_report, options.output_dir)


def render_stored_reports(options: Options) -> Iterator[Results]:
    """Write each report that ``--reports-only`` requests, and yield its results."""
    root, name, labels = options.output_dir, options.job.name, options.job.participant_label
    outputs = select_outputs(root, name, options.level, labels, "Remove --reports-only to compute them")
    excluded = [] if labels else list_excluded_subjects(root, name)
    outputs = [output for output in outputs if output.subject not in excluded]
    for output in outputs:
        _validate_report_options(options, output.read())
    (root / ".locks").mkdir(exist_ok=True)
    for output in outputs:
        with output.lock():
            results = _write_report(root, output)
        yield results


def _write_report(root: Path, output: Output) -> Results:
    """Write the report of ``output``, which may be in a staging directory below ``root``."""
    from bidsmvpa.report.page import render_report  # It imports Matplotlib, which is slow.

    verify_completeness(results := output.read())
    metadata = results.metadata
    members = find_group_members(results, list(_iter_stored(root, metadata.pooled_name))) if metadata.pooled else []
    metadata.reports = {label: name for label, name in metadata.reports.items() if (root / name).exists()}
    output.write_report(*render_report(output, results, members))
    return results


def _validate_report_options(options: Options, results: Results) -> None:
    """Accept only the analysis options that ``results``, or the subjects that they pool, were computed with."""
    mismatches = []
    for name, value in normalise_settings(options.settings.to_dict(), options.bids_dir).items():
        stored = [level[name] for level in (results.settings, results.metadata.pooled_settings) if name in level]
        is_union = name == "where" and sorted(value) == sorted(condition for level in stored for condition in level)
        if name in options.explicit_names and value not in stored and not is_union:
            mismatches.append(format_flag(name))
    if mismatches:
        raise UsageError(
            f"--reports-only analyses nothing, and the results of {results.prefix} named {results.name!r} did not use "
            f"{format_list(mismatches)} as given here. Remove that, or replace --reports-only with --name LABEL."
        )


def update_output_directory(root: Path, changed_prefixes: Collection[str]) -> None:
    """Update the reports' links and notices, and the study's table and the methods text, from every job's results."""
    with lock_output(root, "citation"):
        analyses, current, notices = _read_directory(root)
        index = ChecksumIndex(root, root / "logs/checksums.json")
        try:
            if study := _tabulate_study(root, analyses, current):
                index.write_files(_serialize_study(root, study))
                index.write_files({root / "index.html": render_index(study, analyses, current).encode()})
            if analyses:
                texts = render_citation_files(current, describe_study(study) if study else ())
                index.write_files({root / "logs" / name: text.encode() for name, text in texts.items()})
        except (DataError, MissingInputError) as error:  # Another analysis's corrupt file must not fail this job.
            log.warning("The methods text was not updated, nor any index.html. %s", error)
        describe_plan = _make_plan_describer(root)
        for results, notice in zip(analyses, notices):
            if notice:
                log.warning("%s is out of date, and is left out of the methods text. %s", results.report, notice)
            if not results.subject or results.prefix in changed_prefixes or "group" in changed_prefixes:
                _update_report(
                    Output(root, results.name, results.subject), results, analyses, notice, describe_plan(results)
                )


def read_study(root: Path) -> StudyTable | None:
    """Return the table of the results that ``root`` now holds, or None if no study file was run there."""
    return _tabulate_study(root, *_read_directory(root)[:2]) if read_study_record(root).names else None


def _read_directory(root: Path) -> tuple[list[Results], list[Results], list[str]]:
    """Return all stored results, those that are neither excluded nor out of date, and each one's staleness notice."""
    analyses = list(_iter_stored(root))
    excluded = {name: list_excluded_subjects(root, name) for name in {results.name for results in analyses}}
    for results in (results for results in analyses if results.subject):
        results.metadata.excluded[:0] = [f"sub-{label}" for label in excluded[results.name]]
    notices = [_describe_staleness(root, results, analyses) for results in analyses]
    current = [one for one, notice in zip(analyses, notices) if not notice and one.subject not in excluded[one.name]]
    return analyses, current, notices


def _tabulate_study(root: Path, analyses: list[Results], current: list[Results]) -> StudyTable | None:
    """The sidecar lists the analyses that have had scores, so that deleting one does not shrink the family."""
    earlier_names = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        earlier_names = list(map(str, json.loads((root / "study.json").read_bytes())["ScoredAnalyses"]))
    record = read_study_record(root)
    return tabulate_study(record, analyses, current, earlier_names) if record.names else None


def _serialize_study(root: Path, study: StudyTable) -> dict[Path, bytes]:
    sidecar = {
        "Description": "The main score of each analysis in each target region, corrected over the whole study.",
        "Analyses": study.names,
        "ScoredAnalyses": study.scored_names,
        "Sources": [format_bids_uri(results.files["scores"][0], {"": root}) for results in study.analyses],
        **{name: {"Description": (COLUMNS | STUDY_COLUMNS)[name]} for name in study.table},
    }
    return {root / "study.tsv": serialize_table(study.table), root / "study.json": serialize_json(sidecar)}


def _iter_stored(root: Path, name: str = "*") -> Iterator[Results]:
    for output in list_outputs(root, name):
        try:
            if results := output.load():
                yield results
        except DataError as error:
            log.warning("%s", error)


def _describe_staleness(root: Path, results: Results, analyses: list[Results]) -> str:
    """Return the reason why ``results`` are out of date, if they are a group's and are."""
    if results.subject:
        return ""
    if changed := find_changed_subjects(results, analyses):
        return f"The results of {format_list(changed)} have changed since. Run the group level again."
    pooled = get_pooled_digests(results)
    if labels := [label for name in pooled for label in list_excluded_subjects(root, name) if label in pooled[name]]:
        return f"A later job excluded {format_subjects(labels)}. Run the group level again, with --overwrite."
    return ""


def _make_plan_describer(root: Path) -> Callable[[Results], str]:
    try:
        return read_study_record(root).describe
    except DataError as error:
        message = f"The plan cannot be verified. {error}"
        return lambda _: message


def _update_report(output: Output, results: Results, analyses: list[Results], notice: str, plan: str) -> None:
    with output.lock():
        index = output.read_report_index()
        page = output.report.read_text(encoding="utf-8") if index.is_unedited(output.report) else ""
        if page and (updated_page := update_navigation(page, results, analyses, notice, plan)) != page:
            index.write_files({output.report: updated_page.encode()})
        elif notice and not page:  # The notice cannot be written into an edited page.
            output.remove_report()

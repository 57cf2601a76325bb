"""Parse options by name, as the schema declares them, and format them as arguments again."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bidsmvpa.errors import MissingInputError, UsageError, format_hint
from bidsmvpa.options.schema import SPECS
from bidsmvpa.options.values import as_list, resolve_path

LABEL_OPTIONS = {"participant_label": "SubjectLabel", "session_label": "SessionLabel", "task": "TaskLabel"}
"""The options that also accept a file of labels, with their IDs in the BIDS execution specification."""


def validate_option(name: str, value: Any, directory: Path = Path()) -> Any:
    """Return one option's typed value. Relative paths start at ``directory``."""
    spec = SPECS[name]
    try:
        parsed = spec.parse(_expand_label_files(value, directory) if name in LABEL_OPTIONS else value)
    except ValueError as error:
        raise UsageError(f"{format_flag(name)} cannot be {value!r:.300}: {str(error).rstrip('.')}") from None
    if spec.resolve and isinstance(parsed, tuple):
        return tuple(spec.resolve(part, directory) for part in parsed)
    return spec.resolve(parsed, directory) if spec.resolve else parsed


def validate_options(raw_options: Mapping[str, Any], directory: Path = Path()) -> dict[str, Any]:
    """Return the typed values of the options that are set. Names may have hyphens."""
    parsed = {}
    for key, value in raw_options.items():
        if (name := key.replace("-", "_")) not in SPECS:
            raise UsageError(f"There is no option {key!r}.{format_hint(name, SPECS)}")
        if value is not None and not (SPECS[name].nargs == "*" and value is False):
            parsed[name] = validate_option(name, value, directory)
    return parsed


def read_utf8(path: Path, kind: str) -> str:
    """Read the label or config file ``path``, which ``kind`` names in errors."""
    try:
        text = path.read_text("utf-8-sig", "replace")
    except OSError as error:
        raise MissingInputError(f"Cannot read the {kind} file {path}: {error.strerror}. Check the path.") from None
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:  # UTF-16 without a BOM decodes, with NULs.
        raise UsageError(f"The {kind} file {path} is not UTF-8 text; it may be UTF-16. Save it again as UTF-8.")
    return text


def _expand_label_files(value: Any, directory: Path) -> list[Any]:
    """Replace each path by the lines of its file. A BIDS label contains neither a dot nor a slash."""
    labels = []
    for argument in as_list(value):
        if not re.search(r"[./\\]", str(argument)):
            labels.append(argument)
            continue
        text = read_utf8(Path(resolve_path(argument, directory)), "label")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        if not lines or not all(re.fullmatch(r"[\w+-]+", line) for line in lines):
            raise ValueError("the file must contain one label on each line, and nothing else")
        labels += lines
    return labels


def format_flag(name: str) -> str:
    """Format ``work_dir`` as ``--work-dir``."""
    return "--" + name.replace("_", "-")


def format_arguments(options: Mapping[str, Any]) -> list[str]:
    """Format parsed ``options`` as the arguments of a command."""
    arguments: list[str] = []
    for name, value in options.items():
        parts = [] if value is True else [str(part) for part in as_list(value)]
        if any(part.startswith("-") for part in parts):
            arguments += [f"{format_flag(name)}={part}" for part in parts]
        else:
            arguments += [format_flag(name), *parts]
    return arguments

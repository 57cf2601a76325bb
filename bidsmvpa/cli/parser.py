"""The command's arguments and its Boutiques descriptor, from the declared options."""

import json
import re
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from typing import Any, NoReturn

from bidsmvpa import errors
from bidsmvpa.errors import UsageError, format_hint
from bidsmvpa.options import LABEL_OPTIONS, LEVEL_ALIASES, SECTIONS, SPECS, format_flag, format_help
from bidsmvpa.version import __version__

_SUMMARY = "Decode fMRI data with runs held out, test the result by permutation, and check whether it can be believed."
_USAGE = "bidsmvpa BIDS_DIR OUTPUT_DIR {participant,group} [options]\n       bidsmvpa --demo DIR"
_LEVEL_HELP = "Each participant, or all together."
_DATA_OPTIONS = ("participant_label", "task", "derivatives", "target", "classes", "where")
_COMMON_OPTIONS = (*_DATA_OPTIONS, "roi", "control_roi", "searchlight", "name")
_ERRORS = {error.exit_code: error.__doc__ for error in vars(errors).values() if getattr(error, "exit_code", 1) != 1}
Input = dict[str, Any]


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `bidsmvpa --help`.")


def _list_flags(name: str, with_underscores: bool = False) -> list[str]:
    """List the flags of an option. Spellings with underscores work, but are never shown."""
    flags = [format_flag(name), *SPECS[name].aliases]
    return flags + ["--" + flag[2:].replace("-", "_") for flag in flags if with_underscores and "-" in flag[2:]]


def _build_parser(for_help: bool) -> _Parser:
    parser = _Parser("bidsmvpa", _USAGE, _SUMMARY, allow_abbrev=False, add_help=False, argument_default=SUPPRESS)
    parser.add_argument("bids_dir", metavar="BIDS_DIR", nargs="?", help="The BIDS dataset, with its events files.")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", nargs="?", help="Where derivatives and reports go.")
    level_help = f"{_LEVEL_HELP} Also: subject, dataset."
    parser.add_argument("level", metavar="{participant,group}", nargs="?", help=level_help)
    parser.add_argument("-h", "--help", action="store_true", help="Show this help.")
    parser.add_argument("--version", action="version", version=f"bidsmvpa {__version__}", help="Show the version.")
    parser.add_argument("--demo", metavar="DIR", help="Simulate a study in DIR/bids, and analyse it into DIR/out.")
    parser.add_argument("--bids-exec-spec", action="store_true", help="Print the Boutiques descriptor.")
    sections = {title: [name for name in names if name not in _COMMON_OPTIONS] for title, names in SECTIONS.items()}
    for title, names in {"Start with these ten": list(_COMMON_OPTIONS), **sections}.items():
        group = parser.add_argument_group(title)
        for name in names:
            spec = SPECS[name]
            arity: dict[str, Any] = {"action": "store_true"}
            if spec.kind != "Flag":
                arity = {"action": "extend" if spec.nargs else "store", "nargs": spec.nargs, "metavar": spec.metavar}
            group.add_argument(*_list_flags(name, not for_help), dest=name, help=format_help(name), **arity)
    return parser


def format_usage() -> str:
    """Return the text of ``--help``."""
    return _build_parser(for_help=True).format_help()


def _attach_negative_values(arguments: Sequence[str]) -> list[str]:
    """Join ``--lags -4:16`` with ``=``, because argparse would take ``-4:16`` for a flag."""
    scalar_flags = {flag for name, spec in SPECS.items() if not spec.nargs for flag in _list_flags(name, True)}
    joined: list[str] = []
    for argument in arguments:
        if joined and joined[-1] in scalar_flags and re.match(r"-\.?\d", argument):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined


def parse_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """Return only the arguments that were specified, so that a config file can supply the rest."""
    namespace, unknown = _build_parser(for_help=False).parse_known_args(_attach_negative_values(arguments))
    if unknown:
        known_flags = [flag for name in SPECS for flag in _list_flags(name)]
        unexpected = next((argument for argument in unknown if argument.startswith("-")), unknown[0]).split("=")[0]
        raise UsageError(
            f"Unexpected argument {unexpected!r}.{format_hint(unexpected, known_flags)} See `bidsmvpa --help`."
        )
    return vars(namespace)


def _make_input(identifier: str, name: str, kind: str, description: str) -> Input:
    return {"id": identifier, "name": name, "type": kind, "description": description, "value-key": f"[{identifier}]"}


def _make_optional_input(identifier: str, flag: str, kind: str, description: str) -> Input:
    return _make_input(identifier, flag, kind, description) | {"command-line-flag": flag, "optional": True}


def _describe_option(name: str) -> Input:
    spec = SPECS[name]
    identifier = LABEL_OPTIONS.get(name, name.title().replace("_", ""))
    entry = _make_optional_input(identifier, format_flag(name), spec.kind, format_help(name))
    if spec.nargs:
        entry["list"] = True
    if spec.choices:
        entry["value-choices"] = spec.choices
    if spec.kind == "Number" and spec.metavar.startswith("N"):
        entry["integer"] = True
    return entry


def render_descriptor() -> str:
    """Return the Boutiques descriptor as JSON."""
    inputs = [
        _make_input("InputDataset", "BIDS_DIR", "File", "The BIDS dataset: exactly one, so order does not matter.")
        | {"list": True, "min-list-entries": 1, "max-list-entries": 1},
        _make_input("OutputLocation", "OUTPUT_DIR", "String", "Where derivatives and reports go."),
        _make_input("AnalysisLevel", "Level", "String", _LEVEL_HELP) | {"value-choices": [*LEVEL_ALIASES]},
        *map(_describe_option, SPECS),
        _make_optional_input("Help", "--help", "Flag", "Show the help."),
        _make_optional_input("ToolVersion", "--version", "Flag", "Show the version."),
    ]
    content = {
        "name": "bidsmvpa",
        "description": _SUMMARY,
        "tool-version": __version__,
        "schema-version": "0.5",
        "command-line": " ".join(["bidsmvpa", *(entry["value-key"] for entry in inputs)]),
        "inputs": inputs,
        "output-files": [{"id": "Results", "name": "Derivatives and reports", "path-template": "[OutputLocation]"}],
        "error-codes": [{"code": code, "description": _ERRORS[code]} for code in sorted(_ERRORS)],
        "tags": {"domain": ["neuroinformatics", "fmri"], "bids": True},
        "custom": {"BIDSAppSpecVersion": "0.1.0"},
    }
    return json.dumps(content, indent=2)

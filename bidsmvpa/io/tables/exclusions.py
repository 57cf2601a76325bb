"""Parse ``--exclude``: subjects, sessions and runs, each named by any of its entities."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product, takewhile
from pathlib import Path

import pandas as pd

from bidsmvpa.errors import NothingMatchedError, UsageError, format_list
from bidsmvpa.io.tables.text_files import normalize_column_name, read_table, read_text
from bidsmvpa.options.settings import ACQUISITION
from bidsmvpa.options.values import is_table
from bidsmvpa.records import MISSING
from bidsmvpa.records.cells import normalise_column, normalise_integer

Rule = Mapping[str, str]  # From an entity's key in file names, such as ``sub``, to its label.
_ENTITY_COLUMNS = {
    name + ending: key
    for long_name, key in [*ACQUISITION.items(), ("participant", "sub")]
    for name, ending in product((long_name, key), ("", "s", "_id", "_label", "_number", "_no", "_nr"))
}
_NAME_COLUMNS = _ENTITY_COLUMNS | dict.fromkeys(("id", "name", "file", "filename", "bids_name"), "sub")
_FLAG_COLUMNS = {"exclude": True, "excluded": True, "include": False, "included": False}  # The value that excludes.
_FLAGS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)
_COMMENT_COLUMN = re.compile(r"(?i).*(reason|note|comment|remark|description).*|why|date|rater|unnamed 1")
_SELECTOR = re.compile(
    r"(?i)(?<![a-z])(run|ses|task|acq|scan|block|day|visit|wave|time|cond|first|last|only|keep|retain|pass|fail|good"
    r"|us[ae]|valid|accept|reject|drop|remov|[ie][nx]clu|true|false|status|decision)|(?<![\d.])\d+(?!\.?\d)"
)
"""A word or an integer by which a further column could select runs, or mark rows that are not excluded."""
_TITLE = re.compile(r"(?i)(?!.*(includ|keep))[a-z]+[ :][^\d-]*|exclu[a-z]+|")
_TITLE_MARKER = re.compile(r"(?i):|exclu|\b(subject|participant|session|run|scan|list|study|data|out|to|of|for)s?\b")
"""What distinguishes a title from a line of alphabetic subject labels."""
_UNKNOWN_COLUMN = (
    "which could change what is excluded. To have it ignored, start its name with note. Otherwise rename it to one of "
    f"{format_list(ACQUISITION)} or exclude (yes or no). A row without a run excludes every run."
)
_NO_SUBJECT = "names no subject. Add one, or exclude a run of all subjects outside the file: --exclude FILE run-03."


@dataclass(frozen=True)
class Exclusions:
    """Rules, each of which excludes the runs that have all of its entities."""

    rules: tuple[Rule, ...] = ()

    @classmethod
    def from_options(cls, values: Sequence[str]) -> Exclusions:
        """Parse values that are each a name or the path of a file of names."""
        rules = (_read_file(Path(value)) if is_table(value) else _parse_line(value, "--exclude") for value in values)
        return cls(tuple(chain.from_iterable(rules)))

    @property
    def subjects(self) -> list[str]:
        """The subjects that are excluded entirely."""
        return [rule["sub"] for rule in self.rules if set(rule) == {"sub"}]

    def filter_subjects(self, subjects: Iterable[str]) -> tuple[str, ...]:
        """Return the ``subjects`` that are not excluded entirely."""
        return tuple(subject for subject in subjects if {"sub": subject} not in self.rules)

    def is_excluded(self, name: str) -> bool:
        """Whether a rule matches the name of a file or run, such as ``sub-02_task-faces_run-3``."""
        return any(rule.items() <= _parse_entities(name).items() for rule in self.rules)

    def validate_matches(self, names: Sequence[str], source: object) -> None:
        """Raise an error for a rule that matches none of ``names``: a typo would leave its run in the analysis."""
        entities = [_parse_entities(name).items() for name in names]
        if unmatched := [rule for rule in self.rules if not any(rule.items() <= pairs for pairs in entities)]:
            rules = format_list("_".join(map("-".join, rule.items())) for rule in unmatched)
            raise NothingMatchedError(f"--exclude {rules} matches nothing in {source}. Spell it as the files do.")


def _parse_entities(name: str) -> dict[str, str]:
    pairs = re.findall(r"(?:^|_)([a-zA-Z]+)-([^_.]+)", name)
    return {key.lower(): _normalise_label(key.lower(), label) for key, label in pairs}


def _normalise_label(key: str, label: str) -> str:
    return re.sub(r"^0+(?=\d)", "", normalise_integer(label)) if key == "run" else label


def _parse_name(name: str, location: str, default_key: str | None) -> list[tuple[str, str]]:
    """Return the keys and labels of ``sub-02_run-03``, of a BOLD file's path, or of a bare label of ``default_key``."""
    if "_bold" in name and len(name.split()) == 1:
        parts = ["-".join(pair) for pair in _parse_entities(Path(name).name).items() if pair[0] in _ENTITY_COLUMNS]
    else:
        parts = re.split("[_/]", name.strip("/"))
        if default_key and "-" not in parts[0]:
            parts[0] = f"{default_key}-{normalise_integer(parts[0])}"
    partitions = (part.partition("-") for part in parts)
    pairs = [(_ENTITY_COLUMNS.get(key.lower(), ""), label) for key, _, label in partitions]
    if not pairs or not all(key and re.fullmatch(r"[^\s.,;]+", label) for key, label in pairs):
        raise UsageError(
            f"{location} has {name!r}, which is no name such as sub-02 or sub-02_run-03. Its parts are any of: "
            f"{format_list(ACQUISITION.values())}. In a file, write one name on each line, and any comment after a #."
        )
    return [(key, _normalise_label(key, label)) for key, label in pairs]


def _build_rule(pairs: Sequence[tuple[str, str]], location: str) -> Rule:
    rule: dict[str, str] = {}
    for key, label in pairs:
        if rule.setdefault(key, label) != label:
            raise UsageError(f"{location} has both {key}-{rule[key]} and {key}-{label}. Write each as a separate name.")
    return rule


def _parse_line(line: str, location: str, allow_bare_label: bool = True) -> list[Rule]:
    """Names that each have a subject are separate rules. Otherwise they are the parts of one: ``sub-02 run-03``."""
    words = re.findall(r"[^\s,;|\"'\x1a]+", line)
    names = [_parse_name(word, location, "sub" if allow_bare_label and len(words) == 1 else None) for word in words]
    if not all("sub" in dict(pairs) for pairs in names):
        names = [list(chain.from_iterable(names))]
    return [_build_rule(pairs, location) for pairs in names]


def _read_file(path: Path) -> list[Rule]:
    """Read a list of names, or a table. Raise ``UsageError`` for anything that could have another meaning."""
    lines = {number: line.partition("#")[0].strip() for number, line in enumerate(read_text(path).split("\n"), 1)}
    preamble = takewhile(lambda line: not re.search(r"(?i)^\W*\d|\b(sub|ses|run)-", line), lines.values())
    if any(map(_is_header, preamble)):
        return list(_read_table_rules(path))
    rules: dict[int, list[Rule]] = {}
    has_title = False  # Under a title such as "Bad runs", a bare label need not be a subject.
    for number, line in lines.items():
        if not rules and _TITLE.fullmatch(text := line.strip('\t,;" ')):
            has_title |= bool(text)
            if text and not _TITLE_MARKER.search(text):
                advice = "Start a title with #, or write one subject on each line."
                raise UsageError(f"Line {number} of {path} has {text!r}, which could be a title or labels. {advice}")
        else:
            rules[number] = _parse_line(line, f"Line {number} of {path}", not has_title)
    has_subject = {number: "sub" in rule for number, line_rules in rules.items() for rule in line_rules}
    if len(set(has_subject.values())) > 1:
        raise UsageError(f"Line {min(has_subject, key=has_subject.__getitem__)} of {path} {_NO_SUBJECT}")
    return list(chain.from_iterable(rules.values()))


def _is_header(line: str) -> bool:
    cells = [normalize_column_name(cell.strip('" ')) for cell in re.split(r"[\t,;|]", line)]
    words = line.casefold().split()
    is_spaced = all(word in _NAME_COLUMNS | _FLAG_COLUMNS or _COMMENT_COLUMN.fullmatch(word) for word in words)
    return any(cell in _NAME_COLUMNS for cell in [*cells, *words[:1] * is_spaced])


def _read_table_rules(path: Path) -> Iterator[Rule]:
    table = read_table(path, [tuple(_NAME_COLUMNS)], tuple(_FLAG_COLUMNS), index_name="unnamed").apply(normalise_column)
    for column in table.columns.difference([*_NAME_COLUMNS, *_FLAG_COLUMNS]):
        cells = table[column][table[column] != MISSING]
        is_ambiguous = any(_SELECTOR.search(f"{column} {cell}") or re.fullmatch(r"\D{1,4}", cell) for cell in cells)
        if is_ambiguous and not _COMMENT_COLUMN.fullmatch(column):
            raise UsageError(f"{path} has the column {column!r}, {_UNKNOWN_COLUMN}")
    keys = {column: _NAME_COLUMNS[column] for column in table if column in _NAME_COLUMNS}
    for number, row in table.iterrows():
        location = f"Line {number} of {path}"
        if not _is_excluded(row, location):
            continue
        row = row[list(keys)][lambda cells: cells != MISSING]
        subject = " ".join(cell for column, cell in row.items() if _ENTITY_COLUMNS.get(column) == "sub")
        for column, cell in row.drop(list(_ENTITY_COLUMNS), errors="ignore").items():
            if subject and cell not in subject and not _parse_entities(Path(cell).name).keys() & _ENTITY_COLUMNS:
                raise UsageError(f"{path} has the column {column!r}, {_UNKNOWN_COLUMN}")  # As for a person's name.
        pairs = [pair for column, cell in row.items() for pair in _parse_name(cell, location, keys[column])]
        rule = _build_rule(pairs, location)
        if not rule or ("sub" in keys.values() and "sub" not in rule):
            raise UsageError(f"{location} {_NO_SUBJECT}")
        yield rule


def _is_excluded(row: pd.Series, location: str) -> bool:
    cells = row.filter(list(_FLAG_COLUMNS)).to_dict()
    flags = {column: _FLAGS.get(cell.casefold()) for column, cell in cells.items()}
    decisions = {flag == _FLAG_COLUMNS[column] for column, flag in flags.items()}
    if None in flags.values() or len(decisions) > 1:
        actual = format_list(f"{cell!r} in the column {column}" for column, cell in cells.items())
        raise UsageError(f"{location} has {actual}. Write yes or no, in one such column.")
    return all(decisions)

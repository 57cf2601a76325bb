"""A table gives the same cells with every separator."""

import csv

import pytest

from bidsmvpa.io.tables.text_files import read_table


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("name", ["note", "a, b, c, d", "a;b;c;d", "x|y", "it's"])
def test_delimiter_in_a_column_name_is_no_separator(tmp_path, name, separator, quoting):
    with (tmp_path / "table").open("w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([["onset", name], ["1,5", name]])
    assert read_table(tmp_path / "table", ["onset"]).to_dict("list") == {"onset": ["1,5"], name: [name]}


@pytest.mark.parametrize("text", ["Participant ID\n01\n", "Ages, by participant\nparticipant_id   age\n 01  30\n"])
def test_header_without_delimiter_is_one_column_or_space_separated(tmp_path, text):
    (tmp_path / "table").write_text(text)
    assert list(read_table(tmp_path / "table", ["participant_id"])["participant_id"]) == ["01"]

"""The command conforms to the BIDS execution specification that its descriptor names."""

import json

import pytest

from bidsmvpa.cli import main
from bidsmvpa.cli.parser import render_descriptor
from bidsmvpa.errors import MissingInputError, UsageError
from bidsmvpa.options import Options


@pytest.mark.parametrize(("alias", "level"), [("subject", "participant"), ("dataset", "group")])
def test_level_aliases_give_the_same_request(alias, level):
    assert Options.from_mapping("bids", "out", alias, {}) == Options.from_mapping("bids", "out", level, {})


@pytest.mark.parametrize("level", ["run", "session", "meta", "particpant"])
def test_unsupported_level_exits_with_17(tmp_path, level):
    assert main([str(tmp_path), str(tmp_path / "out"), level]) == 17


def test_descriptor_declares_the_required_inputs():
    inputs = {entry["id"]: entry for entry in json.loads(render_descriptor())["inputs"]}
    assert {"AnalysisLevel", "Help", "InputDataset", "OutputLocation", "ToolVersion"} <= set(inputs)
    assert inputs["AnalysisLevel"]["value-choices"] == ["subject", "dataset"]
    assert inputs["InputDataset"]["list"]


@pytest.mark.parametrize("option", ["participant_label", "session_label", "task"])
@pytest.mark.parametrize("content", ["01\n02\n", "\ufeff01 \r\n\r\n02"])
def test_label_file_equals_its_labels(tmp_path, option, content):
    path = tmp_path / "labels.txt"
    path.write_text(content, "utf-8")
    expected = Options.from_mapping("bids", "out", "subject", {option: ["01", "02", "03"]})
    assert Options.from_mapping("bids", "out", "subject", {option: [path, "03"]}) == expected


def test_label_file_in_a_config_file_is_relative_to_it(tmp_path):
    (tmp_path / "labels.txt").write_text("sub-07\n")
    (tmp_path / "config.toml").write_text('participant_label = "labels.txt"')
    options = Options.from_mapping("bids", "out", "subject", {"config": tmp_path / "config.toml"})
    assert options.job.participant_label == ("07",)


@pytest.mark.parametrize("content", [b"", b"\n", b"01\t23\n", "01".encode("utf-16")])
def test_empty_or_malformed_label_file_is_refused(tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(UsageError, match=r"labels\.txt"):
        Options.from_mapping("bids", "out", "subject", {"participant_label": str(tmp_path / "labels.txt")})


def test_missing_label_file_is_refused(tmp_path):
    with pytest.raises(MissingInputError, match=r"labels\.txt"):
        Options.from_mapping("bids", "out", "subject", {"participant_label": tmp_path / "labels.txt"})

"""Options are parsed once into typed values, and stored as text."""

import pickle

import pytest

from bidsmvpa.errors import UsageError
from bidsmvpa.options import Options, validate_option


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("lags", "-4:16", {"first": -4, "last": 16, "step": None}),
        ("times", "-2:8:0.5", {"first": -2, "last": 8, "step": 0.5}),
        ("where", "cue != a, b", {"column": "cue", "relation": "!=", "patterns": ("a", "b")}),
        ("classes", "animate=cat,face", {"name": "animate", "members": ("cat", "face")}),
        ("roi", "vt=/a.nii:1,2", {"name": "vt", "path": "/a.nii", "labels": ("1", "2"), "cutoffs": {}}),
        ("control_roi", "v1=/t.nii:top=20:above=3", {"cutoffs": {"top": 20, "above": 3}}),
        ("param", "C=0.1,auto,true", {"name": "C", "values": (0.1, "auto", True)}),
        ("robustness", "hrf=4.0,SPM", {"name": "hrf", "values": ("4", "spm")}),
        ("hrf", "glover + derivative", {"family": "glover", "peak": 5, "term_count": 2}),
        ("cv", "holdout:0.2x5", {"name": "holdout", "arguments": ("0.2", "5")}),
        ("covariate", "group:age", {"columns": ("group", "age")}),
        ("item", "word+speaker", {"columns": ("word", "speaker")}),
    ],
)
def test_a_value_has_its_parts_and_its_text(name, text, expected):
    parsed = pickle.loads(pickle.dumps(validate_option(name, text)))
    (token,) = parsed if isinstance(parsed, tuple) else [parsed]
    assert {attribute: getattr(token, attribute) for attribute in expected} == expected
    assert str(token) == text


def test_a_parsed_value_is_read_only():
    with pytest.raises(AttributeError, match="read-only"):
        validate_option("lags", "0:4").last = 8


def test_stored_settings_are_plain_strings():
    stored = Options.from_mapping(
        "bids", "out", "participant", {"where": {"cue": "a"}, "regress": True}
    ).effective_settings
    assert {type(value) for value in (*stored["where"], *stored["param"], stored["lags"], stored["cv"])} == {str}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
@pytest.mark.parametrize(("name", "content"), [("participant_label", "01\n02\n"), ("config", "seed = 1\n")])
def test_a_utf16_file_is_named_with_the_remedy(name, content, encoding, tmp_path):
    (path := tmp_path / "saved.txt").write_text(content, encoding)
    with pytest.raises(UsageError, match=r"saved\.txt is not UTF-8.*Save it again as UTF-8"):
        Options.from_mapping("bids", "out", "participant", {name: path})

"""Stored tables keep their meaning when they are read back, pooled or reported again."""

import numpy as np
import pandas as pd
import pytest

import bidsmvpa
from bidsmvpa.records.cells import map_number_spellings
from tests.helpers import as_volumes, edit_tables, write_betas


def write_subjects(directory, class_names, run_counts):
    rng = np.random.default_rng(0)
    subjects = {}
    for index, (names, run_count) in enumerate(zip(class_names, run_counts), 1):
        codes = np.tile(np.arange(12) % len(names), run_count)
        patterns = 5 * np.eye(6)[codes] + rng.standard_normal((len(codes), 6))
        subjects[f"0{index}"] = as_volumes(patterns), np.array(names)[codes], np.repeat(np.arange(run_count) + 1, 12)
    return write_betas(directory, subjects)


def test_number_spellings_are_one_class_in_every_group_table(command, tmp_path):
    betas = write_subjects(tmp_path, [("1", "2", "rest"), ("1.0", "2.0", "rest")], [3, 3])
    command(tmp_path, "--betas", betas, "--pairwise", "--rsa")
    results = bidsmvpa.load(command(tmp_path, level="group").root)
    assert results.metadata.classes == {"1": 24, "2": 24, "rest": 24}
    assert results.confusion.groupby("label")["count"].sum().to_dict() == {"1": 24, "2": 24, "rest": 24}
    assert set(results.confusion["predicted"]) == {"1", "2", "rest"}
    for table in (results.pairwise, results.rdm):
        assert table[["first", "second"]].to_numpy().tolist() == [["1", "2"], ["1", "rest"], ["2", "rest"]]
    assert "0 to 12" not in (tmp_path / "out/logs/CITATION.md").read_text()
    command(tmp_path, "--betas", betas, "--cv", "subject", "--name", "across", level="group")
    assert bidsmvpa.load(tmp_path / "out", "across").metadata.classes == {"1": 24, "2": 24, "rest": 24}


def test_only_equal_integers_are_merged():
    assert map_number_spellings(["01", "1.0", "1.00", "2.0", "rest"]) == {"1.0": "1", "1.00": "1"}


def test_learning_curve_includes_a_subject_with_fewer_runs(command, tmp_path):
    command(tmp_path, "--betas", write_subjects(tmp_path, [("a", "b")] * 3, [5, 5, 3]), "--learning-curve")
    curve = command(tmp_path, level="group").read_table("curve", directory="group")
    assert set(curve["n_subjects"]) == {3}
    assert set(curve["unit"]) == {"samples"}
    subject_curves = [bidsmvpa.load(tmp_path / "out", subject=label).curve for label in ("01", "02", "03")]
    expected = pd.concat(subject_curves).query("n_train == 24")["score"].mean()
    assert curve.set_index("n_units")["score"][24] == pytest.approx(expected)


def test_formula_in_a_header_is_escaped_and_round_trips(analysed_study, rerun):
    edit_tables(
        analysed_study.glob("sub-01/func/*events.tsv"), lambda events: events.assign(**{"=1+1": "007x", "'@a": "=b"})
    )
    result = rerun("--overwrite")
    assert {"'=1+1", "''@a"} < set(result.read_table("samples", directory="sub-01/func"))
    assert '"\'=1+1"' in result.find_path("samples.json", directory="sub-01/func").read_text()
    samples = bidsmvpa.load(result.root, subject="01").samples
    assert samples.loc[0, ["=1+1", "'@a"]].tolist() == ["007x", "=b"]


@pytest.mark.parametrize("level", ["participant", "group"])
@pytest.mark.parametrize("option", [("--model", "svm"), ("--permutations", "1000"), ("--exclude", "sub-02")])
def test_reports_only_rejects_options_that_were_not_used(analysed_study, command, level, option):
    command(analysed_study, level="group")
    result = command(analysed_study, "--reports-only", *option, level=level, report=True)
    assert result.code == 64
    assert f"did not use {option[0]} as given" in result.log

"""A rerun marks a group as out of date only if its values differ by more than rounding error."""

from dataclasses import replace

import pytest

import bidsmvpa
from bidsmvpa.io.results import LazyMapping
from bidsmvpa.workflows import participant
from tests.helpers import edit_json


@pytest.fixture
def modify_results(monkeypatch):
    """Apply a function to the results of each later analysis, before they are stored."""
    analyse = participant.analyse

    def install(modify):
        def analyse_and_modify(*arguments):
            modify(results := analyse(*arguments))
            return results

        monkeypatch.setattr(participant, "analyse", analyse_and_modify)

    return install


def scale_table(results, factor):
    results.tables["null"]["score"] *= factor


def scale_map(results, factor):
    results.map_values["mean"] = replace(results.map_values["mean"], values=results.map_values["mean"].values * factor)


def reverse_tables(results):
    results.tables = LazyMapping({key: results.tables[key] for key in reversed(list(results.tables))})


@pytest.mark.parametrize("scale", [scale_table, scale_map])
def test_only_a_change_beyond_rounding_error_outdates_the_group(analysed_study, command, rerun, modify_results, scale):
    root = command(analysed_study, level="group").root
    old_checksums = bidsmvpa.load(root, subject="01").provenance["Checksums"]
    modify_results(lambda results: scale(results, 1 + 3e-7))
    assert "out of date" not in rerun().log
    assert bidsmvpa.load(root, subject="01").provenance["Checksums"] != old_checksums
    modify_results(lambda results: scale(results, 1 + 1e-4))
    assert "sub-01 have changed" in rerun().log


def test_digest_of_release_0_3_0_survives_a_rerun(analysed_study, command, rerun, modify_results, tmp_path):
    edit_json(tmp_path.glob("out/sub-*/func/*analysis.json"), ValuesDigest=None, ManifestChecksum=None)
    assert command(analysed_study, level="group").code == 0
    modify_results(reverse_tables)
    assert "out of date" not in rerun().log


def test_digest_does_not_depend_on_the_order_of_tables(rerun, modify_results, tmp_path):
    modify_results(reverse_tables)
    actual = bidsmvpa.load(rerun(out=tmp_path / "reversed").root, subject="01").provenance["ValuesDigest"]
    assert actual == bidsmvpa.load(tmp_path / "out", subject="01").provenance["ValuesDigest"]

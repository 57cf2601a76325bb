"""No writer removes or replaces a file whose checksum it did not record."""

import json

import pytest

from bidsmvpa.io.derivatives.output import ChecksumIndex, Output
from bidsmvpa.simulate.simulation import Simulation
from bidsmvpa.workflows.demo import make_demo
from tests.helpers import edit_json


def append_comment(path):
    path.write_bytes(content := path.read_bytes() + b"\n# edited\n")
    return content


def read_backup(path):
    (backup,) = path.parent.glob(f"{path.name.split('.')[0]}.backup*{path.suffix}")
    return backup.read_bytes()


def test_edits_stay_in_place_until_the_results_change(rerun):
    root = rerun(report=True).root
    figure_paths = sorted(root.glob("sub-01/figures/*.svg"))
    paths = [root / "sub-01_desc-mvpa.html", figure_paths[0], next(root.glob("sub-01/func/*config.toml"))]
    expected = {path: append_comment(path) for path in (*paths, root / "logs/CITATION.md")}
    rerun("--overwrite")
    assert sorted(root.glob("sub-01/figures/*.svg")) == figure_paths
    rerun("--name", "other")
    rerun("--reports-only", report=True)
    assert {path: path.read_bytes() for path in expected} == expected
    assert "other" in (root / "logs/CITATION.new.md").read_text()

    rerun("--overwrite", "--model", "gnb")
    assert [read_backup(path) for path in paths] == [expected[path] for path in paths]
    assert [path.name for path in root.glob("*.html")] == ["sub-01_desc-mvpa.backup1.html"]
    assert len(list(root.glob("sub-01/figures/*"))) == 1
    assert 'model = "gnb"' in paths[2].read_text()


def test_edited_table_and_manifest_are_backed_up(rerun, tmp_path):
    table_path, manifest_path = (
        next(tmp_path.glob(f"out/sub-01/func/*_{ending}")) for ending in ("scores.tsv", "analysis.json")
    )
    original = table_path.read_bytes()
    edited = append_comment(table_path)
    edit_json([manifest_path], Remark="checked")
    rerun("--overwrite")
    assert table_path.read_bytes() == original
    assert read_backup(table_path) == edited
    assert json.loads(read_backup(manifest_path))["Remark"] == "checked"
    assert len(list(tmp_path.rglob("*backup*"))) == 2


def test_edited_group_report_is_renamed_when_out_of_date(analysed_study, command, rerun):
    output = Output(command(analysed_study, level="group").root, "mvpa")
    output.write_report("<main></main>", {})
    expected = append_comment(output.report)
    rerun("--exclude", "sub-03")
    assert not output.report.exists()
    assert read_backup(output.report) == expected


def test_report_without_checksums_is_backed_up(tmp_path):
    output = Output(tmp_path, "mvpa", "01")
    output.write_report("page", {"null": "figure"})
    output.get_figure_path("figures", "json").write_text(json.dumps({"Figures": [output.get_figure_path("null").name]}))
    output.remove_report()
    assert read_backup(output.report) == b"page"
    assert read_backup(output.get_figure_path("null")) == b"figure"


@pytest.mark.parametrize("new_content", [b"first", b"second"])
def test_no_backup_is_overwritten(tmp_path, new_content):
    path = tmp_path / "text.md"
    for content in (b"one", b"two"):
        path.write_bytes(content)
        ChecksumIndex(tmp_path, tmp_path / f"{content.decode()}.json").write_files({path: new_content})
    assert [file.read_bytes() for file in sorted(tmp_path.glob("*.md"))] == [b"one", b"two", new_content]


def test_shared_files_keep_the_users_entries(rerun, tmp_path):
    generators = [{"Name": "bidsmvpa", "Version": "0.3.0", "Description": "On a cluster"}, {"Name": "Manual"}]
    edit_json([description_path := tmp_path / "out/dataset_description.json"], GeneratedBy=generators)
    (ignore_path := tmp_path / "out/.bidsignore").write_text("# notes\n\na\n\n# notes\n")
    rerun()
    first, second = json.loads(description_path.read_text())["GeneratedBy"]
    assert first["Description"] == "On a cluster"
    assert second == {"Name": "Manual"}
    assert ignore_path.read_text().startswith("# notes\n\na\n\n# notes\n*.html\n")


def test_demo_keeps_an_edited_input(tmp_path, monkeypatch):
    monkeypatch.setattr(Simulation, "write_run", lambda *arguments: None)
    make_demo(tmp_path)
    expected = append_comment(path := next(tmp_path.rglob("*_events.tsv")))
    make_demo(tmp_path)
    assert path.read_bytes() == expected

"""Outputs are valid, complete and reproducible, and writing them never loses earlier results."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest

import bidsmvpa
from bidsmvpa.io.derivatives.output import Output
from bidsmvpa.io.images.series import Series
from tests.helpers import QUICK, edit_json, edit_tables, find_mask, save_image


def read_files(root, pattern="*"):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob(pattern) if path.is_file()}


def test_derivatives_pass_the_validator_and_describe_their_columns(clean_study, command):
    flags = "--param penalty=0.1,1 --learning-curve --pairwise --rsa --searchlight 9 --save samples --random-runs 5"
    outcome = command(clean_study, "--roi", f"r={find_mask(clean_study)}", *flags.split())
    validator = Path(sys.executable).with_name("bids-validator-deno")
    validation = subprocess.run([validator, outcome.root], capture_output=True, text=True)
    assert validation.returncode == 0, validation.stdout
    design_tables = ("samples", "folds", "innerfolds")
    result_tables = ("scores", "checks", "predictions", "null", "randomruns", "confusion", "rdm", "curve")
    for suffix in (*design_tables, *result_tables):
        sidecar = json.loads(outcome.find_path(f"{suffix}.json").read_text())
        assert set(outcome.read_table(suffix)) < set(sidecar)
        assert sidecar["Sources"][0].startswith("bids:preproc:sub-01/func/")
    predictions = outcome.read_table("predictions").query("region == 'r'")
    assert (predictions["label"] == predictions["predicted"]).mean() == pytest.approx(outcome.get_score()["score"])
    curve = outcome.read_table("curve").query("region == 'r'")
    assert curve["score"].iloc[0] < curve["score"].iloc[-1]
    assert curve["score"].iloc[-1] == outcome.get_score()["score"]
    assert len(outcome.read_table("pairwise").query("region == 'r'")) == 3
    methods = (outcome.root / "logs/CITATION.md").read_text()
    for phrase in ("11 runs", "33 samples", "49 permutations", "inner folds", "searchlight", "Crossnobis", "(5 draws)"):
        assert phrase in methods
    assert "kriegeskorte2006" in (outcome.root / "logs/CITATION.bib").read_text()


def test_pairwise_score_matches_a_two_class_analysis(clean_study, command):
    pair = command(clean_study, "--pairwise").read_table("pairwise").query("region == 'brain'").iloc[0]
    two_class = command(clean_study, "--classes", pair["first"], pair["second"], "--name", "two").get_score(name="two")
    # With two classes, the third is modelled as one regressor.
    assert pair["score"] == pytest.approx(two_class["score"], abs=0.1)


def test_other_results_are_replaced_only_on_request(study, command):
    before = read_files(command(study, "--save", "samples").root, "*desc-mvpa*")
    refused = command(study, "--model", "svm")
    assert refused.code == 73
    assert "--model" in refused.log
    assert "--overwrite" in refused.log
    assert command(study, "--save", "samples").code == 0
    edit_tables(study.rglob("*events.tsv"), lambda table: table.assign(onset=table["onset"] + 6))
    assert command(study, "--save", "samples").code == 73
    assert read_files(refused.root, "*desc-mvpa*") == before
    assert command(study, "--model", "svm", "--overwrite").code == 0
    assert not list(refused.root.rglob("*betas*"))


def test_other_datasets_are_not_written_into(study, command):
    before = read_files(study)
    for output_directory in (study, study / "derivatives/masks", study / "participants.tsv/x"):
        assert command(study, out=output_directory).code == 73
    assert read_files(study) == before


def test_a_full_disk_keeps_the_earlier_results(clean_study, command, monkeypatch):
    before = read_files(command(clean_study).root)
    write_bytes = Path.write_bytes

    def write_to_full_disk(path, content):
        if content.startswith(b"<!doctype html>"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_to_full_disk)
    outcome = command(clean_study, "--model", "ridge", "--overwrite", report=True)
    assert outcome.code == 74
    assert "No space left" in outcome.log
    assert read_files(outcome.root) == before


def test_killed_job_leaves_no_manifest_and_a_rerun_completes(clean_study, command, tmp_path):
    script = (
        "import os, pathlib, sys; from bidsmvpa.cli import main; move = pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda a, b: os.kill(os.getpid(), 9) if 'samples.tsv' in a.name else move(a, b)\n"
        "main(sys.argv[1:])"
    )
    arguments = [clean_study, tmp_path / "out", "participant", *QUICK]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == -9
    for pattern in ("sub-*/func/*_scores.tsv", "*.html", "sub-*/func/*analysis.json"):
        assert not list((tmp_path / "out").glob(pattern))
    assert command(clean_study).get_score()["n_samples"] == 33
    assert not list(tmp_path.glob("out/.incomplete*"))


def test_the_stored_config_repeats_the_analysis_and_flags_override_it(clean_study, command, tmp_path):
    first = command(
        clean_study, "--classes", "alive=cat,face", "house", "--onset-shift=-1", "--roi", f"r={find_mask(clean_study)}"
    )
    repeated = command(clean_study, "--config", first.find_path("config.toml"), out=tmp_path / "again", quick=False)
    assert read_files(repeated.root, "*.tsv*") == read_files(first.root, "*.tsv*")
    options = ["--config", first.find_path("config.toml"), "--permutations", 9]
    other = command(clean_study, *options, out=tmp_path / "other", quick=False)
    assert len(other.read_table("null").query("region == 'r'")) == 9


def test_python_gives_the_commands_tables_with_any_thread_count(clean_study, command, tmp_path):
    options = {
        "classes": {"alive": ["cat", "face"], "house": "house"},
        "param": {"penalty": [0.1, 1]},
        "searchlight": 9,
    }
    summary = bidsmvpa.run(
        clean_study, tmp_path / "python", "participant", permutations=49, random_runs=0, nprocs=3, **options
    )
    outcome = command(
        clean_study, "--classes", "alive=cat,face", "house", "--param", "penalty=0.1,1", "--searchlight", 9
    )
    for pattern in ("*.tsv*", "*.nii.gz"):
        assert read_files(tmp_path / "python", pattern) == read_files(outcome.root, pattern)
    assert summary.scores["score"][0] == outcome.get_score()["score"]
    assert summary.reports[0].exists()
    with pytest.raises(bidsmvpa.BidsMvpaError, match="Did you mean 'permutations'"):
        bidsmvpa.run(clean_study, tmp_path, permutation=3)


def test_the_cache_skips_the_images_and_is_never_stale(study, command, tmp_path, monkeypatch):
    reads = []
    iter_tiles = Series.iter_tiles

    def record_read(series, *arguments):
        reads.append(series.paths[0].name)
        return iter_tiles(series, *arguments)

    monkeypatch.setattr(Series, "iter_tiles", record_read)

    def count_image_reads(*options):
        reads.clear()
        assert command(study, "-w", tmp_path / "work", "--overwrite", *options).code == 0
        return sum(name.endswith("bold.nii.gz") for name in reads)

    assert count_image_reads() == 11
    assert count_image_reads("--model", "svm", "--cv", "run:2") == 0
    assert count_image_reads("--smooth", 5) == 11
    path = next(study.rglob("*run-02*bold.nii.gz"))
    status = path.stat()
    image = nib.load(path)
    os.utime(save_image(path, image.get_fdata()[..., ::-1], image.affine), ns=(status.st_atime_ns, status.st_mtime_ns))
    edit_tables(study.rglob("*run-03_events.tsv"), lambda table: table.assign(onset=table["onset"] + 1))
    assert count_image_reads() == 2
    for stored in tmp_path.rglob("*.npz"):
        stored.write_bytes(stored.read_bytes()[:100])
    assert count_image_reads() == 11


def test_markup_and_formulas_in_labels_stay_text(study, command):
    labels = {"cat": "<b>a/b</b>", "face": "=1+1", "house": '$\\frac{$ & _x_ "q"'}
    edit_tables(study.rglob("*events.tsv"), lambda table: table.replace(labels))
    outcome = command(study, "--roi", f"../<i>r</i>={find_mask(study)}", "--pairwise", "--rsa", "--save", "patterns")
    assert set(outcome.read_table("samples")["label"]) == {"<b>a/b</b>", "'=1+1", labels["house"]}
    assert set(Output(outcome.root, "mvpa", "01").load().tables["samples"]["label"]) == set(labels.values())
    for page in outcome.root.rglob("*.html"):
        assert "<b>a/b" not in page.read_text()
        assert "<i>r" not in page.read_text()
        assert "&lt;b&gt;a/b" in page.read_text()
    assert r"\$\textbackslash{}frac\{\$ \& \_x\_" in (outcome.root / "logs/CITATION.tex").read_text()
    assert all(
        path.name.replace("-", "").replace("_", "").replace(".", "").isalnum() for path in outcome.root.rglob("*")
    )


def test_format_version_1_loads_and_pools(command, tmp_path):
    """The fixture holds the tables that the first release wrote for simulated patterns. Never regenerate it."""
    out = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "out")
    results = Output(out, "mvpa", "a").load()
    assert len(results.tables["scores"]) == 1
    assert len(results.tables["samples"]) == 12
    assert len(results.tables["null"]) == 19
    assert command(tmp_path, level="group", quick=False).get_score(directory="group")["n_subjects"] == 2
    edit_json([Output(out, "mvpa", "a").manifest], FormatVersion=99)
    assert "Upgrade" in command(tmp_path, level="group").log


def test_help_imports_no_scientific_package():
    code = "import sys; from bidsmvpa.cli import main; main(['--help']); print('numpy' in sys.modules)"
    stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--control-roi" in stdout
    assert stdout.split()[-1] == "False"

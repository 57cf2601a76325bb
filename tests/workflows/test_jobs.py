"""Many subjects: processes, simultaneous jobs, a Dask cluster and Nipype."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import LocalCluster

import bidsmvpa
from bidsmvpa.cli import main
from bidsmvpa.options import render_markdown
from bidsmvpa.runtime import resources
from bidsmvpa.runtime.executor import map_in_processes, map_on_cluster
from bidsmvpa.simulate.simulation import PARADIGMS
from tests.conftest import SMALL
from tests.helpers import QUICK

ROOT = Path(__file__).parents[2]


def read_outputs(root):
    return {path.name: path.read_bytes() for path in [*root.glob("sub-*/func/*.tsv*"), root / "logs/CITATION.md"]}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    SMALL.write(root / "bids", replace(PARADIGMS["block"], repeats=2, events=4), subjects=4, runs=4)
    bidsmvpa.run(root / "bids", root / "serial", permutations=49, random_runs=0, nprocs=1)
    return SimpleNamespace(bids_dir=root / "bids", outputs=read_outputs(root / "serial"))


@pytest.fixture(scope="module")
def scheduler():
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield cluster.scheduler_address


def test_four_jobs_at_once_give_the_tables_of_one(reference, tmp_path):
    arguments = [
        sys.executable,
        "-m",
        "bidsmvpa",
        reference.bids_dir,
        tmp_path,
        "participant",
        *QUICK,
        "--participant-label",
    ]
    jobs = [
        subprocess.Popen([*arguments, f"0{number}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        for number in range(1, 5)
    ]
    assert [job.wait() for job in jobs] == [0] * 4
    assert read_outputs(tmp_path) == reference.outputs


def test_two_processes_give_the_same_and_a_bad_file_fails_one_subject(reference, command, tmp_path):
    bids = shutil.copytree(reference.bids_dir, tmp_path / "bids")
    (invalid_path := next(bids.glob("sub-02/func/*events.tsv"))).write_text("nonsense")
    outcome = command(bids, "--nprocs", 2)
    assert outcome.code == 65
    assert str(invalid_path) in outcome.log
    assert outcome.log.splitlines()[-1] == "1 of 4 participants failed."
    names = [name for name in reference.outputs if name.startswith("sub") and "sub-02" not in name]
    assert {name: reference.outputs[name] for name in names}.items() < read_outputs(outcome.root).items()


def test_a_dask_cluster_gives_the_same(reference, scheduler, command):
    assert read_outputs(command(reference.bids_dir, "--scheduler", scheduler).root) == reference.outputs


def test_a_killed_worker_fails_only_its_task(scheduler):
    def run_task(index):
        return os.kill(os.getpid(), 9) if index == 1 else index

    for outcomes in (
        dict(map_in_processes(run_task, range(6), 2)),
        dict(map_on_cluster(run_task, range(6), scheduler)),
    ):
        assert "killed" in str(outcomes.pop(1))
        assert outcomes == {index: index for index in (0, 2, 3, 4, 5)}


def test_the_nipype_example(reference, tmp_path, monkeypatch):
    monkeypatch.setenv("NIPYPE_NO_ET", "1")
    make_workflow = runpy.run_path(str(ROOT / "examples/nipype_workflow.py"))["build_workflow"]
    directories = map(
        str, (reference.bids_dir, reference.bids_dir / "derivatives/fmriprep", tmp_path / "out", tmp_path / "work")
    )
    (group,) = (
        node for node in make_workflow(*directories, permutations=49, random_runs=0).run().nodes if node.name == "group"
    )
    assert group.result.outputs.reports == [str(tmp_path / "out/group_desc-mvpa.html")]
    expected = {name: content for name, content in reference.outputs.items() if name.startswith("sub")}
    assert expected.items() <= read_outputs(tmp_path / "out").items()


def test_resource_limits_are_read_from_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "900")
    assert resources.get_cpu_limit() == 1
    assert resources.get_memory_limit() == 900


def test_the_descriptor_and_the_option_reference_are_current(capsys):
    assert main(["--bids-exec-spec"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((ROOT / "boutiques.json").read_text())
    assert render_markdown() in (ROOT / "docs/options.md").read_text()
    for name in ("CITATION.cff", "Dockerfile"):
        assert bidsmvpa.__version__ in (ROOT / name).read_text()


def test_a_closed_pipe_gives_no_traceback():
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "wb") as pipe:
        job = subprocess.run(
            [sys.executable, "-m", "bidsmvpa", "--help"], stdout=pipe, stderr=subprocess.PIPE, check=False
        )
    assert job.stderr == b""
    assert job.returncode == 141

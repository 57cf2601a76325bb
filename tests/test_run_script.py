"""run.py checks the Python version, and reuses `.venv` only if it matches."""

import ast
import sys
from unittest.mock import Mock

import pytest

import run

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stub interpreters are shell scripts")


@pytest.fixture
def venv_python(tmp_path, monkeypatch):
    path = tmp_path / ".venv/bin/python"
    path.parent.mkdir(parents=True)
    monkeypatch.setattr(run, "VENV_DIRECTORY", tmp_path / ".venv")
    monkeypatch.setattr(run, "VENV_PYTHON", path)
    return path


def test_script_parses_on_python_3_6():
    assert ast.parse((run.ROOT / "run.py").read_text(), feature_version=(3, 6)).body


def test_old_python_gets_the_command_to_run(monkeypatch):
    monkeypatch.setattr(run, "sys", Mock(version_info=(3, 13, 0), version="3.13.0", executable="python3"))
    assert run.main("demo").endswith("is 3.13.0. Install Python 3.14, and run: python3.14 run.py demo")


@pytest.mark.parametrize(("minor_offset", "expected"), [(0, True), (1, False), (-3, False)])
def test_venv_is_usable_only_with_the_same_minor_version(venv_python, monkeypatch, minor_offset, expected):
    venv_python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    venv_python.chmod(0o755)
    (venv_python.parent / "pip.py").touch()
    monkeypatch.chdir(venv_python.parent)
    monkeypatch.setattr(run, "sys", Mock(version_info=(3, sys.version_info.minor + minor_offset, 0)))
    assert run.is_venv_usable() == expected


def test_venv_of_a_removed_interpreter_is_not_usable(venv_python, tmp_path):
    venv_python.symlink_to(tmp_path / "removed")
    assert not run.is_venv_usable()

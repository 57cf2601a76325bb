"""Set up a checkout in `.venv` and run a task: `python3 run.py demo [DIR] | test | install [EXTRA] | generate`."""

# This file must parse on Python 3.6, so that an unsupported interpreter reaches the version check in main().
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

MIN_PYTHON_VERSION = (3, 14)
ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
VENV_PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def is_venv_usable() -> bool:
    """Return whether `.venv` runs, has pip, and has the minor version of the interpreter that runs this script."""
    probe = f"import pip, sys; sys.exit(sys.version_info[:2] != {tuple(sys.version_info[:2])})"
    return VENV_PYTHON.exists() and subprocess.call([VENV_PYTHON, "-c", probe], stderr=subprocess.DEVNULL) == 0


def install_package(extras: str = "") -> None:
    """Install the checkout with ``extras``, such as ``"[test]"``, unless its path and pyproject.toml are unchanged."""
    if not is_venv_usable():
        print(f"Creating {VENV_DIRECTORY} with Python {sys.version.split()[0]}", flush=True)
        venv.create(VENV_DIRECTORY, clear=True, with_pip=True, symlinks=os.name != "nt")
    digest = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    marker_path = VENV_DIRECTORY / f"installed-{digest}{extras}"
    if marker_path.exists():
        return
    print(f"Installing bidsmvpa{extras} into {VENV_DIRECTORY}", flush=True)
    arguments = ["install", "--quiet", "--editable", f"{ROOT}{extras}"]
    commands = [["pip", *arguments]]
    if extras:  # The extras have many packages, and uv installs them several times faster than pip.
        commands = [["pip", "install", "--quiet", "uv"], ["uv", "pip", *arguments, "--python", VENV_PYTHON]]
    for command in commands:
        if subprocess.call([VENV_PYTHON, "-m", *command]):
            sys.exit(f"The installation failed: see the output of {command[0]} above.")
    marker_path.touch()


def capture_output(*arguments: str) -> str:
    """Run `.venv`'s Python with ``arguments``, and return its standard output."""
    return subprocess.check_output([VENV_PYTHON, "-X", "utf8", *arguments], encoding="utf-8")


def generate_files() -> None:
    """Rewrite boutiques.json and the tables of docs/options.md from the option schema."""
    (ROOT / "boutiques.json").write_text(capture_output("-m", "bidsmvpa", "--bids-exec-spec"), "utf-8")
    page_path = ROOT / "docs" / "options.md"
    introduction = page_path.read_text("utf-8").partition("\n## ")[0]
    tables = capture_output("-c", "from bidsmvpa.options import render_markdown; print(render_markdown(), end='')")
    page_path.write_text(f"{introduction}\n{tables}", "utf-8")


def main(task: str = "", *arguments: str) -> "int | str | None":
    """Run ``task``, and return the argument for `sys.exit`."""
    if sys.version_info < MIN_PYTHON_VERSION:
        return (
            f"bidsmvpa requires Python 3.14 or later, but {sys.executable} is {sys.version.split()[0]}. "
            "Install Python 3.14, and run: python3.14 run.py " + " ".join([task, *arguments])
        )
    if task == "demo":
        install_package()
        return subprocess.call([VENV_PYTHON, "-m", "bidsmvpa", "--demo", *(arguments or ["demo"])])
    if task == "test":
        install_package("[test]")
        # Many tests start a Python subprocess, and without bytecode files each would compile the package again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        # The tests of a file share fixtures, so each file runs in one process.
        xdist_options = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadfile", "--no-loadscope-reorder"]
        return subprocess.call([VENV_PYTHON, "-m", "pytest", *xdist_options, *arguments], cwd=ROOT)
    if task == "generate":
        install_package()
        return generate_files()
    if task == "install":
        return install_package(f"[{arguments[0]}]" if arguments else "")
    return __doc__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""The ``bidsmvpa`` command. Scientific packages are imported only once there is work to do."""

import gc
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bidsmvpa.cli.parser import format_usage, parse_arguments, render_descriptor
from bidsmvpa.errors import BidsMvpaError, UsageError
from bidsmvpa.options import Options, format_arguments

_BROKEN_PIPE_EXIT_CODE = 141  # As a shell reports SIGPIPE.


def run_program() -> int:
    """Run ``main`` in a process that does nothing else, with fewer full garbage collections.

    Scanning the libraries' objects during imports and at exit would take a quarter of a short analysis.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    try:
        exit_code = main()
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = _BROKEN_PIPE_EXIT_CODE
    gc.freeze()
    return exit_code


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with ``arguments``, by default those of the process, and return its exit code."""
    try:
        parsed = parse_arguments(sys.argv[1:] if arguments is None else arguments)
        if parsed.get("help") or parsed.get("bids_exec_spec"):
            print(format_usage() if parsed.get("help") else render_descriptor())
        elif "demo" in parsed:
            _run_demo(Path(parsed.pop("demo")), parsed)
        else:
            _run_analysis(parsed)
    except BidsMvpaError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Interrupted. Finished results are kept; run the same command again for the rest.", file=sys.stderr)
        return 130
    return 0


def _run_analysis(parsed: dict[str, Any]) -> None:
    if "level" not in parsed:
        raise UsageError("Give BIDS_DIR, OUTPUT_DIR and participant or group before any option. See `bidsmvpa --help`.")
    options = Options.from_mapping(parsed.pop("bids_dir"), parsed.pop("output_dir"), parsed.pop("level"), parsed)

    from bidsmvpa.cli.console import print_summary, show_progress
    from bidsmvpa.workflows.job import run_job

    with show_progress() as progress:
        summary = run_job(options, progress)
    print_summary(summary)
    if error := summary.get_error():
        raise error


def _run_demo(directory: Path, parsed: dict[str, Any]) -> None:
    if set(parsed) - {"nprocs", "mem", "overwrite"}:
        raise UsageError("--demo goes with no other argument but --nprocs, --mem and --overwrite.")

    from bidsmvpa.workflows.demo import make_demo

    print(f"Simulating a study in {directory / 'bids'}", flush=True)
    for purpose, arguments in make_demo(directory):
        arguments += format_arguments(parsed)
        print(f"\n# {purpose}\n$ {shlex.join(['bidsmvpa', *arguments])}", flush=True)
        _run_analysis(parse_arguments(arguments))

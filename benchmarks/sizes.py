"""How the further analyses grow: each on a small study, the usual one, and two of ten times its size.

Times are of `bidsmvpa.run`, with 1000 permutations, every check and the report.
Arguments select the rows whose options contain one of them.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import bidsmvpa
from benchmarks.support.studies import MANY_TRIALS, TRIALS, Study
from benchmarks.support.tables import print_row
from benchmarks.support.timing import format_duration, format_options, measure_seconds, time_command

STUDIES = {
    "Small": Study(replace(TRIALS, classes=("a", "b", "c"), repeats=4), 5, (14, 14, 14), parcel=70, seed=1),
    "Usual": Study(seed=2),
    "10x the voxels": Study(shape=(69, 69, 69), parcel=5000, seed=3),
    "10x the samples": replace(MANY_TRIALS, seed=4),
}
OPTIONS = [
    {},
    {"whiten": "none"},
    {"hrf": "3,5,7"},
    {"metric": "auc"},
    {"nuisance": "rating", "censor": 0.5, "exclude": "sub-1_run-2"},
    {"times": "-4:16"},
    {"times": "0:8", "generalize": True},
    {"times": "0:8", "train_times": "4:6"},
    {"metric": "distinctness"},
    {"by": "context"},
    {"target": "trial_type+context"},
    {"relate": "rating"},
    {"target": "angle", "circular": 180, "model": "iem"},
    {"rsa": "column:size", "no_decoding": True},
    {"rsa": "column:size", "times": "0:8"},
    {"reinstatement": "image", "train": "run<3", "test": "run>2"},
]


def measure_row(options, roots, output_directory):
    row = {"Options": f"`{' '.join(format_options(options))}`" if options else "None"}
    for name, root in roots.items():
        atlas = root / "atlas.nii.gz"
        run_options = {"derivatives": root, "roi": f"a={atlas}:1", "control_roi": f"b={atlas}:2", **options}

        def run(root=root, run_options=run_options):
            bidsmvpa.run(root, output_directory / root.name, nprocs=1, overwrite=True, **run_options)

        row[name] = format_duration(measure_seconds(run, 2 if name == "Small" else 1))
        if name == "Usual":
            seconds, _ = time_command(root, output_directory / root.name, "participant", *format_options(run_options))
            row["Usual, by the command"] = format_duration(seconds)
    return row


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    selected = [options for options in OPTIONS if any(text in str(options) for text in sys.argv[1:] or [""])]
    with tempfile.TemporaryDirectory() as directory:
        roots = {
            name: replace(study, has_factors=True).write(Path(directory, str(study.seed)))
            for name, study in STUDIES.items()
        }
        for options in selected:
            print_row(measure_row(options, roots, Path(directory, "out")), with_header=options is selected[0])

"""``--demo``: a simulated study, with the commands of a valid analysis and of one that leaks."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from bidsmvpa.errors import OutputRefusedError
from bidsmvpa.io.derivatives.output import ChecksumIndex
from bidsmvpa.simulate.simulation import PARADIGMS, Simulation

_README = b"Simulated by `bidsmvpa --demo`. Nobody was scanned.\n"  # Identifies a directory that may be rewritten.


def make_demo(demo_directory: Path) -> list[tuple[str, list[str]]]:
    """Write the study, and return the purpose and the arguments of each command."""
    bids_dir = demo_directory / "bids"
    simulation = Simulation(effect=0.45)
    paradigm = replace(PARADIGMS["block"], classes=("face", "house", "tool", "word"), repeats=1)
    try:
        bids_dir.mkdir(parents=True, exist_ok=True)
        readme_path = bids_dir / "README"
        if any(bids_dir.iterdir()) and not (readme_path.exists() and readme_path.read_bytes() == _README):
            raise OutputRefusedError(f"{bids_dir} is not empty, and is not a demo. Give --demo a new directory.")
        readme_path.write_bytes(_README)
        with TemporaryDirectory() as staging:
            simulation.write(Path(staging), paradigm, subjects=4, runs=12)
            contents = {bids_dir / path.relative_to(staging): path.read_bytes() for path in Path(staging).rglob("*.*")}
        ChecksumIndex(bids_dir, bids_dir / ".checksums.json").write_files(contents)
    except OSError as error:
        raise OutputRefusedError(f"Cannot write {demo_directory}: {error.strerror}. Give another directory.") from None
    signal, control = (simulation.get_mask_path(bids_dir, name) for name in ("signal", "control"))
    directories = [str(bids_dir), str(demo_directory / "out")]
    regions = ["--roi", f"signal={signal}", "--control-roi", f"control={control}"]
    leaky = ["--participant-label", "01", "--roi", f"no_signal={control}", "--samples", "lss", "--cv", "kfold:8"]
    leaky_purpose = "A leaky one: a region with no signal, and the events of each block shuffled into folds."
    return [
        ("A sound analysis: whole runs are held out.", [*directories, "participant", *regions]),
        ("The group: is the effect common, or only in somebody?", [*directories, "group"]),
        (leaky_purpose, [*directories, "participant", *leaky, "--name", "leaky"]),
    ]

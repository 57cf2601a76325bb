"""The schemes ``run`` and ``run:K``."""

from dataclasses import dataclass

from bidsmvpa.errors import UsageError
from bidsmvpa.model_selection.schemes.scheme import Scheme, group_across_classes, split_runs
from bidsmvpa.records import Array, Layout


@dataclass(frozen=True)
class LeaveRunsOut(Scheme):
    """Hold out ``k`` runs: by default one, or one of each class if each run has a single class."""

    k: int | None = None
    arguments = r"(?::(\d+))?"

    def make_folds(self, layout: Layout, codes: Array) -> Array:
        units = group_across_classes(layout.chunk, codes)
        if self.k is None or not units.any():
            return split_runs(units)
        unit_size = 1 if units is layout.chunk else codes.max() + 1
        if self.k % unit_size:
            hint = f"Use --cv run, which holds out one run of each class, or a multiple of {unit_size}."
            raise UsageError(f"Each run holds one class, so --cv run:{self.k} would unbalance training. {hint}")
        max_k = units.max() * unit_size
        if not unit_size <= self.k <= max_k:
            raise UsageError(f"--cv run:{self.k} leaves a side empty. With these runs, K is {unit_size} to {max_k}.")
        return split_runs(units, self.k // unit_size, self.seed)


SCHEME = LeaveRunsOut

"""Drop the samples that censored volumes leave ill-determined."""

from dataclasses import replace

import pandas as pd

from bidsmvpa.records import Array, Run, factorize_columns
from bidsmvpa.samples.events.targets import has_equal_proportions
from bidsmvpa.samples.glm.estimators import RunModel
from bidsmvpa.samples.glm.regressors import build_confound_matrix, orthogonalize, residualize

_MIN_INFORMATION_FRACTION = 0.5
_MIN_DEGREES_OF_FREEDOM = 10


def drop_censored_samples(model: RunModel, censored_rows: pd.Index | None) -> RunModel:
    """Model ``censored_rows`` as other events; by default, the samples that lose half of their information."""
    if not model.run.confounds.censored:
        return model
    is_censored = _find_censored_rows(model) if censored_rows is None else model.decoded.index.isin(censored_rows)
    return model.exclude_rows(is_censored, "censored", "unit")


def _find_censored_rows(model: RunModel) -> Array:
    run, decoded = model.run, model.decoded
    responses = model.build_regressors(decoded, decoded["unit"])
    uncensored_run = replace(run, confounds=replace(run.confounds, censored=()))
    bases = (orthogonalize(build_confound_matrix(variant)) for variant in (run, uncensored_run))
    information, full_information = ((residualize(responses, basis) ** 2).sum(axis=0) for basis in bases)
    degrees_of_freedom = len(run.times) - model.nuisance.shape[1] - responses.shape[1]
    is_saturated = degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM <= degrees_of_freedom + len(run.confounds.censored)
    is_unit_censored = is_saturated | (information < _MIN_INFORMATION_FRACTION * full_information)
    is_censored = is_unit_censored[factorize_columns(decoded["unit"])]
    if decoded["label"][~is_censored].nunique() == 1 < decoded["label"].nunique():  # No contrast remains in this run.
        is_censored[:] = True
    return is_censored


def has_enough_volumes(run: Run) -> bool:
    """Return whether censoring leaves the run enough degrees of freedom after its confounds."""
    return not run.confounds.censored or len(run.times) - build_confound_matrix(run).shape[1] >= _MIN_DEGREES_OF_FREEDOM


def is_balanced_before_censoring(decoded: pd.DataFrame) -> bool:
    """Return whether class proportions were equal across runs, so that head motion never decides the centring."""
    units = decoded.drop_duplicates("unit")
    runs = factorize_columns(*(units[name] for name in ("chunk", "side") if name in units))
    return has_equal_proportions(runs, factorize_columns(units["label"]))

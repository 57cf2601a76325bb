"""Does the design make unrelated patterns fit a model of ``--rsa``?"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd

from bidsmvpa.checks.design.design_noise import build_noise_filter
from bidsmvpa.checks.rules import Z_95
from bidsmvpa.engine.patterns import center_by_group
from bidsmvpa.inference.pvalues import ALPHA
from bidsmvpa.measures.rsa import create_distances
from bidsmvpa.measures.rsa.fits import ModelFits
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.model_selection.cross_validation import split_sets
from bidsmvpa.records import Array, Conditions, FeatureSets, Finding, take_evenly
from bidsmvpa.samples.glm.phases import HRF_SHIFT

_MAX_FEATURES = 256
_SIMULATED_VALUES = 2**20
_Z_90 = 1.282
_SEVERITY = ("pass", "warn", "fail")
_REMEDY = "Classes that are alike in the model must not differ from the others in when they are shown. Mix their order."


def check(evaluation: Evaluation) -> list[Finding]:
    """Simulate equidistant patterns that are as strong as each region's, and in a searchlight as strong as noise."""
    conditions, over_time = evaluation.samples.conditions, evaluation.samples.over_time
    if not evaluation.matrices:
        return []
    if not conditions:
        return [Finding("equidistance", "not_run", "This needs the BOLD series, to pass patterns through their GLM.")]
    variants = [(-1, np.nan, shift) for shift in (-HRF_SHIFT, 0.0, HRF_SHIFT)]
    variants += [(index, time, 0.0) for index, time in enumerate(over_time.times if over_time else ())]
    simulate = cache(partial(_simulate_fits, evaluation, conditions, variants))
    tables = [simulate(1.0, 64).assign(region=None)] if evaluation.method.searchlight else []
    for name, index in evaluation.target_indices.items():
        X = np.asarray(conditions.X)[:, take_evenly(evaluation.regions[index], _MAX_FEATURES)]
        ratio, size = 4 ** np.ceil(np.emath.logn(4, [_estimate_signal_ratio(conditions, X), X.shape[1]]) - 1e-9)
        tables.append(simulate(float(ratio), int(size)).assign(region=name))
    fits = (result for result in evaluation.further_results if result.statistic.name == "rho")
    simulated = pd.concat(tables, ignore_index=True)
    findings = list(make_findings(simulated, [result.to_table() for result in fits if not result.domain.is_map]))
    return [replace(findings[0], rows=simulated.to_dict("records"), table="equidistance"), *findings[1:]]


def make_findings(simulated: pd.DataFrame, fits: list[pd.DataFrame]) -> Iterator[Finding]:
    """Yield the worst finding of each region. ``simulated`` has the rows of one subject, or of several."""
    keys = ["region", "time", "model"]
    cells = simulated.astype({"region": object}).groupby([*keys, "shift"], dropna=False, sort=False)
    rows = cells[["simulated_rho", "simulated_sd", "draws"]].mean()
    rows = rows.assign(simulated_sd=rows["simulated_sd"] / np.sqrt(cells.size())).reset_index()
    observed = pd.concat(fits, ignore_index=True)
    observed = observed.reindex(columns=[*keys, "rho"]).assign(p=observed.filter(regex="^p_").min(axis=1))
    rows = rows.astype({"region": object}).merge(observed.astype({"region": object}), "left", on=keys)
    for _, region_rows in rows.groupby("region", dropna=False, sort=False):
        findings = map(_make_fit_finding, region_rows.to_dict("records"))
        yield max(findings, key=lambda finding: (_SEVERITY.index(finding.status), finding.estimate))


def _make_fit_finding(row: Mapping) -> Finding:
    bias, sd, rho = row["simulated_rho"], row["simulated_sd"], row["rho"]
    bound = bias - Z_95 * sd / np.sqrt(row["draws"])
    is_significant = row["p"] <= ALPHA and rho > 0
    region = row["region"] if isinstance(row["region"], str) else None
    if is_significant and bound >= rho / 2:
        status, advice = "fail", f"That explains the observed {rho:.2f}, so do not report this fit. {_REMEDY}"
    elif is_significant and bound + _Z_90 * sd >= rho:
        status, advice = "warn", f"One draw in ten or more reaches the observed {rho:.2f}, so p is too small. {_REMEDY}"
    elif bound > sd and not region:
        status, advice = "warn", f"The searchlight can show that wherever the classes differ at all. {_REMEDY}"
    else:
        status, advice = "pass", "That explains no significant fit."
    timing = f" at {row['time']:g} s from the onset" if np.isfinite(row["time"]) else ""
    if row["shift"]:
        timing = f" if their response is {abs(row['shift']):g} s {'late' if row['shift'] > 0 else 'early'}"
    summary = f"In this design, unrelated patterns and noise fit the model {row['model']} with rho {bias:z.2f}{timing}."
    return Finding("equidistance", status, f"{summary} {advice}", region, bias, bound, rho / 2)


def _estimate_signal_ratio(conditions: Conditions, X: Array) -> float:
    """Return the variance that a class's patterns share across runs over the rest, or 1 if no class recurs."""
    centred, counts = center_by_group(X.T, conditions.runs).T, np.bincount(conditions.codes)
    if counts.max() == 1:
        return 1.0
    squares = (centred**2).sum()
    products = (pd.DataFrame(centred).groupby(conditions.codes).sum().to_numpy() ** 2).sum() - squares
    fraction = np.clip(products / (counts @ (counts - 1)) / max(squares / len(X), 1e-300), 0.003, 0.94)
    return float(fraction / (1 - fraction))


def _simulate_fits(
    evaluation: Evaluation, conditions: Conditions, variants: list[tuple[int, float, float]], ratio: float, size: int
) -> pd.DataFrame:
    """Return the mean and SD of each model's rho, for each time point (NaN for the GLM) and shift of the HRF."""
    codes, rng = conditions.codes, evaluation.plan.seeds("equidistance")
    distances = create_distances(evaluation, codes, conditions.runs)
    fits = ModelFits(evaluation.matrices, distances.is_defined, np.arange(codes.max() + 1)[None], ["rho"])
    count = int(np.clip(_SIMULATED_VALUES // (size * len(codes)), 24, 100))
    sets = FeatureSets.from_equal_sizes(count, size)
    noise, patterns = (rng.standard_normal((rows, count * size), np.float32) for rows in (len(codes), codes.max() + 2))
    variances = [build_noise_filter(run.weights, run.times) ** 2 for run in conditions.operators]
    scale = float(np.sqrt(ratio * sum(map(np.sum, variances)) / len(codes)))
    patterns = scale * (patterns[:-1] + patterns[-1])  # The last is the response that all classes share.
    tables = []
    for time_index, time, shift in variants:
        X = np.empty_like(noise)
        for run, operator in enumerate(conditions.operators):
            weights = operator.weights if time_index < 0 else conditions.build_time_weights(run)[time_index]
            gains, rows = (weights @ conditions.build_responses(run, shift)).astype(X.dtype), operator.rows
            X[rows] = gains @ patterns[codes[rows]] + build_noise_filter(weights, operator.times) @ noise[rows]
        means = distances.average_cells(X, sets.indices)
        batches = split_sets(sets.sizes * len(codes) + len(distances.is_defined))
        rdms = (distances.compute(means, sets.pad_indices(batch), dtype=np.float32) for batch in batches)
        rhos = np.concatenate([fits.prepare_scorer(rdm)(range(1))["rho"][..., 0] for rdm in rdms])
        moments = {"simulated_rho": rhos.mean(axis=0), "simulated_sd": rhos.std(axis=0, ddof=1), "draws": count}
        tables.append(pd.DataFrame({"time": time, "shift": shift, "model": list(evaluation.matrices), **moments}))
    return pd.concat(tables)

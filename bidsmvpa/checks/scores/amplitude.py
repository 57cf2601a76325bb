"""Is a pattern decoded, or only the region's mean response?"""

from dataclasses import replace

import numpy as np

from bidsmvpa.checks.rules import HAS_IMAGES, IS_DECODING, has_effect
from bidsmvpa.engine.patterns import Patterns
from bidsmvpa.model_selection import Evaluation, evaluate
from bidsmvpa.records import Array, FeatureSets, Finding

REQUIREMENTS = (IS_DECODING, HAS_IMAGES)
_SUFFICIENT_FRACTION = 0.8  # Of the effect, for the mean alone.
_MIN_FEATURES = 3


def check(evaluation: Evaluation) -> list[Finding]:
    """Decode each target region's mean alone, and its pattern without the mean."""
    data = evaluation.samples.data
    regions = evaluation.target_regions
    plan = evaluation.plan.drop_permutations()
    means = [np.array([_compute_means(X, regions[index]) for X in data.versions]) for index in range(len(regions))]
    mean_scores = evaluation.decode_arrays([region_means[:1].T for region_means in means], plan).observed

    def check_region(index: int) -> Finding:
        name = regions.names[index]
        if regions.sizes[index] < _MIN_FEATURES:
            return Finding("amplitude", "not_run", "This needs three features or more.", name)
        sets = FeatureSets.from_regions({name: regions[index]})
        (pattern_score,) = evaluate(replace(data, offsets=means[index]), plan, evaluation.model, sets).observed
        test = evaluation.tests[name]
        return make_finding(name, test.score, pattern_score, mean_scores[index], plan.target.chance, test.significant)

    return list(evaluation.executor.map("Patterns without their means", check_region, range(len(regions))))


def _compute_means(X: Array, columns: Array) -> Array:
    return np.sum([tile[0].sum(axis=0) for tile in Patterns(X, columns[None]).iter_tiles()], axis=0) / len(columns)


def make_finding(region: str, score: float, without: float, alone: float, chance: float, significant: bool) -> Finding:
    """Compare ``score`` with the score ``without`` each sample's mean, and with that of the mean ``alone``."""
    margin = chance + _SUFFICIENT_FRACTION * (score - chance) if has_effect(score - chance, significant) else np.nan
    message = f"The region's mean alone scores {alone:.2f}, "
    message += f"and the pattern with each sample's mean removed {without:.2f}."
    if alone >= margin:
        message += " The mean is enough: a univariate analysis would show this too."
    return Finding("amplitude", "info", message, region, without, alone, margin)

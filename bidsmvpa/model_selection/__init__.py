"""Splitters, permutations, the plan, and the loop over folds and permutations."""

from bidsmvpa.model_selection.cross_validation import Scores, evaluate, iter_scores
from bidsmvpa.model_selection.evaluation import Evaluation
from bidsmvpa.model_selection.pipeline import Pipeline
from bidsmvpa.model_selection.plan import Plan
from bidsmvpa.model_selection.planning import make_plan

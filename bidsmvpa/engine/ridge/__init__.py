"""Held-out ridge regression for many targets and folds, and the classifiers that are derived from it."""

"""Checks of the design, the folds and the permutations."""

"""Checks of the scores and the predictions."""

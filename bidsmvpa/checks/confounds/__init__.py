"""Checks for sources of a score other than the response to the target."""

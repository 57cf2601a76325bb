"""Simulated studies, with a response model that is independent of the one that analyses them."""

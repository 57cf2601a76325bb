"""Volumes and surfaces as flat arrays of features."""

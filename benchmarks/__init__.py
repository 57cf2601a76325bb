"""Benchmarks beside other tools, and the calibration. Each module is a command."""

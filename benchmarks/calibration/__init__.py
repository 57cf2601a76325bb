"""Error rates over simulated studies: `python -m benchmarks.calibration`."""

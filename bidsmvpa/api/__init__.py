"""The public functions: from what users pass to ``Samples``, and nothing else."""

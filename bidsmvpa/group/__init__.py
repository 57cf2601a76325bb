"""The group level: aggregation, contrasts, covariates and power, from the subjects' results alone."""

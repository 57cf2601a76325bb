"""``Results`` as pages, figures and methods text. Nothing here computes a statistic."""

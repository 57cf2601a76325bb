"""The named models: a module for each name in ``options.catalogue.MODELS``."""

"""From events and BOLD to ``Samples``."""

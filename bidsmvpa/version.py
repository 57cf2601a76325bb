"""The version of the package, and of the derivatives it writes."""

__version__ = "0.4.0"

FORMAT_VERSION = 2

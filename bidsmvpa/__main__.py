"""``python -m bidsmvpa``."""

import sys

from bidsmvpa.cli import run_program

if __name__ == "__main__":
    sys.exit(run_program())

"""The colours and markers that all figures share."""

from typing import Any

BLUE = "#0072b2"
ORANGE = "#e69f00"
INK = "#1d2733"
GREY = "#566270"
PALE = "#c9d1db"
WHITE = "#ffffff"
NAVY = "#14207a"
LAVENDER = "#8478c8"
CLASS_COLOURS = (BLUE, ORANGE, "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", INK)  # Okabe and Ito's palette.
BLUES = ("#f8fbfe", "#b5d4ea", "#5ba3d0")  # A scale that is light enough throughout for dark text.
MARKERS = "os^Dv<>X"
ROLE_STYLES: dict[str, Any] = {"target": {"color": BLUE, "marker": "o"}, "control": {"color": ORANGE, "marker": "s"}}


def get_series_style(index: int) -> dict[str, Any]:
    """Return the colour and marker of a series. Both vary, and 64 series have distinct combinations."""
    cycle, colour_index = divmod(index, len(CLASS_COLOURS))
    return {"color": CLASS_COLOURS[colour_index], "marker": MARKERS[(index + cycle) % len(MARKERS)]}

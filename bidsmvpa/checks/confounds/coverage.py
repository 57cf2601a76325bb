"""Does a target region lie in the brain, and were most of its features analysed?"""

from bidsmvpa.errors import format_list
from bidsmvpa.model_selection import Evaluation
from bidsmvpa.records import Finding
from bidsmvpa.records.samples import MIN_RETAINED_FRACTION

_OUTSIDE_BRAIN = (
    "This region lies outside the brain mask, and was analysed as it was given. Whatever decodes there is no "
    "brain activity. Check the mask's space; if it is meant as a control, pass it as --control-roi."
)


def check(evaluation: Evaluation) -> list[Finding]:
    """Warn of each region that lies outside the brain mask, or lost most of its features."""
    regions = evaluation.regions
    findings = [Finding("coverage", "warn", _OUTSIDE_BRAIN, name) for name in regions.outside_brain]
    for name, size in zip(regions.names, regions.sizes):
        if size >= MIN_RETAINED_FRACTION * (initial_size := regions.initial_sizes.get(name, size)):
            continue
        if sources := regions.loss_sources.get(name):
            cause = f"missing in {format_list(sources, 100)}. Check their masks and alignment, or use --exclude."
        else:
            cause = "outside a brain mask, constant or not finite. Check that the images cover the region."
        summary = f"Only {size:,} of this region's {initial_size:,} features were analysed"
        message = f"{summary}, so the score says nothing about the others. They are {cause}"
        findings.append(Finding("coverage", "warn", message, name, size / initial_size))
    return findings

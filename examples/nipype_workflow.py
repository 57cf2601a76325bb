"""Follow fMRIPrep with decoding: `python examples/nipype_workflow.py BIDS_DIR FMRIPREP_DIR OUTPUT_DIR WORK_DIR`.

A node for each participant in fMRIPrep's output directory, then one for the group.
"""

import sys
from pathlib import Path

from nipype import MapNode, Node, Workflow

from bidsmvpa.interfaces import BidsMvpa


def build_workflow(bids_dir, fmriprep_dir, output_dir, work_dir, **options):
    directories = {"bids_dir": bids_dir, "output_dir": output_dir}
    participants = MapNode(
        BidsMvpa(**directories, derivatives=fmriprep_dir, nprocs=1, **options), "participant_label", "participants"
    )
    participants.inputs.participant_label = sorted(
        path.name for path in Path(fmriprep_dir).glob("sub-*") if path.is_dir()
    )
    group = Node(BidsMvpa(**directories, analysis_level="group"), "group")
    workflow = Workflow("decoding", base_dir=work_dir)
    workflow.connect(participants, "scores", group, "after")
    return workflow


if __name__ == "__main__":
    build_workflow(*(str(Path(directory).absolute()) for directory in sys.argv[1:])).run("MultiProc")

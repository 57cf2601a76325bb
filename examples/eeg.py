"""Decode faces from houses in EEG at each time point: `python examples/eeg.py DIRECTORY [FIGURE.pdf]`.

DIRECTORY has a CSV file for each run, as NeuroTechX's N170 recordings do: a time stamp, four channels at
256 Hz, a spare channel, and a marker that is 1 for a house and 2 for a face.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.signal import butter, sosfilt

import bidsmvpa

EPOCH_OFFSETS = np.arange(-24, 154, 4)
"""From 0.09 s before the picture to 0.6 s after it, at 64 Hz."""


def decode_faces(directory):
    epochs, labels, runs = [], [], []
    for run, path in enumerate(sorted(Path(directory).glob("*.csv"))):
        table = np.loadtxt(path, delimiter=",", skiprows=1)
        # A causal filter cannot spread a response to before the stimulus onset.
        eeg = sosfilt(butter(2, (1, 30), "bandpass", fs=256, output="sos"), table[:, 1:5] - table[0, 1:5], axis=0)
        for start in np.flatnonzero(table[: -EPOCH_OFFSETS[-1], -1]):
            epoch = eeg[start + EPOCH_OFFSETS].T
            if start + EPOCH_OFFSETS[0] >= 0 and np.abs(epoch).max() < 75:  # No blink.
                epochs.append(epoch)
                labels.append(["house", "face"][int(table[start, -1]) - 1])
                runs.append(run)
    return bidsmvpa.decode_over_time(np.array(epochs), labels, runs, times=EPOCH_OFFSETS / 256)


if __name__ == "__main__":
    results = decode_faces(sys.argv[1])
    print(results)
    figure_path = sys.argv[2] if len(sys.argv) > 2 else "eeg_timecourse.pdf"
    results.plot("timecourse").savefig(figure_path)
    print(f"The curve is in {figure_path}.")

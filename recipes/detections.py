"""Run the detector on rendered bodies in CMU poses, and save its output with the ground truth."""

import tyro

from splatkin_dev.detections import write_detections

if __name__ == "__main__":
    tyro.cli(write_detections)

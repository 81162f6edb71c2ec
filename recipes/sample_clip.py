"""Render the sample clip: a rigged character turns once in front of a static camera."""

import tyro

from splatkin_dev.sample_clip import write_sample_clip

if __name__ == "__main__":
    tyro.cli(write_sample_clip)

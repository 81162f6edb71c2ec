"""Render training and test sequences of a rigged character, in the directory layout of docs/formats.md."""

import tyro

from splatkin_dev.character_takes import write_character_takes

if __name__ == "__main__":
    tyro.cli(write_character_takes)

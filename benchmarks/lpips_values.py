"""Compare splatkin's LPIPS with published values: python benchmarks/lpips_values.py data_directory"""

import sys
from pathlib import Path

import splatkin
from splatkin_dev.lpips_peer import make_alexnet_available

PUBLISHED_VALUES = [
    ("alex", "I04_ref", "I04_distorted", 0.2572),
    ("alex", "I08_ref", "I08_distorted", 0.0521),
    ("alex", "ex_ref", "ex_p0", 0.722),
    ("alex", "ex_ref", "ex_p1", 0.138),
    ("vgg", "ex_ref", "ex_p0", 0.5686),
    ("vgg", "ex_ref", "ex_p1", 0.4217),
]
TOLERANCE = 1e-3


def main(data_directory: Path) -> None:
    make_alexnet_available()
    image_directory = data_directory / "data/image-pairs"
    for net, name_a, name_b, expected in PUBLISHED_VALUES:
        scores = splatkin.compare(image_directory / f"{name_a}.png", image_directory / f"{name_b}.png", net=net)
        print(f"| {net} | {name_a} : {name_b} | {expected} | {scores.lpips:.4f} | {scores.psnr:.2f} |")
        if abs(scores.lpips - expected) > TOLERANCE:
            sys.exit(f"LPIPS {scores.lpips:.4f} differs from the published {expected} by more than {TOLERANCE}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

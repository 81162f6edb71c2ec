"""Train a small StyleGAN2 generator on a directory of images, on a CPU.

Adversarial training would need millions of images. Here each image has a fixed, approximately normally distributed
code, and the generator learns to reconstruct the image from it, which needs tens of thousands. The codes are the
directory's codes.npy (one row per image, in name order), or else the images' principal components. Results are smooth.
"""

import math
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import safetensors.torch
import torch
import tyro
from torch import Tensor
from torch.nn.functional import avg_pool2d

from splatkin.inset import StyleGAN2
from splatkin.inset.generator_keys import (
    AFFINE_BIAS,
    AFFINE_WEIGHT,
    BIAS,
    CONSTANT_INPUT_KEY,
    CONVOLUTION,
    MEAN_LATENT_KEY,
    NOISE,
    NOISE_STRENGTH,
    TO_RGB,
    UPSAMPLING_CONVOLUTION,
    WEIGHT,
    format_mapping_layer,
    format_synthesis_layer,
)
from splatkin.inset.stylegan import MAPPING_LR_MULTIPLIER
from splatkin.io.images import list_frames, read_image
from splatkin.io.write import check_output_file, write_atomically
from splatkin.progress import showing_progress, track_progress

MAX_PCA_COMPONENT_COUNT = 32
PCA_IMAGE_HEIGHT_PX = 32
LATENT_SIZE = 128
MAPPING_LAYER_COUNT = 3
BATCH_SIZE = 8
MUON_LR = 0.02
ADAM_LR = 0.01
WARMUP_STEP_COUNT = 20
COARSE_STEP_FRACTION = 0.5  # The first steps skip the last block, and so train at half the resolution.
NEWTON_SCHULZ_ITERATION_COUNT = 5


def read_center_crop(path: Path, width: int, height: int) -> np.ndarray:
    """Return the largest centered crop of the right aspect ratio, resized to (`height`, `width`, 3) uint8."""
    image = read_image(path)
    image_height, image_width = image.shape[:2]
    scale = min(image_width / width, image_height / height)
    top = round((image_height - scale * height) / 2)
    left = round((image_width - scale * width) / 2)
    crop = image[top : image_height - top, left : image_width - left]
    return (255 * cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA)).round().astype(np.uint8)


def compute_pca_codes(images: Tensor) -> Tensor:
    """Return the principal component scores of (N, H, W, 3) `images`, with their ranks mapped to normal quantiles."""
    downscale_factor = max(images.shape[1] // PCA_IMAGE_HEIGHT_PX, 1)
    rows = torch.stack([avg_pool2d(image.movedim(2, 0).float(), downscale_factor).flatten() for image in images])
    scores, _, _ = torch.pca_lowrank(rows, min(MAX_PCA_COMPONENT_COUNT, len(rows) - 1), niter=4)
    ranks = scores.argsort(0).argsort(0)
    return torch.special.ndtri((ranks + 0.5) / len(rows))


def initialize_tensors(code_size: int, width: int, height: int, channels: list[int]) -> dict[str, Tensor]:
    """Return the initial tensors of a generator whose blocks have `channels`, keyed as in its file."""
    tensors = {}
    for index, (input_size, output_size) in enumerate(pairwise([code_size] + [LATENT_SIZE] * MAPPING_LAYER_COUNT)):
        prefix = format_mapping_layer(index)
        tensors[f"{prefix}.{WEIGHT}"] = torch.randn(output_size, input_size) / MAPPING_LR_MULTIPLIER
        tensors[f"{prefix}.{BIAS}"] = torch.zeros(output_size)
    upsampling_factor = 2 ** (len(channels) - 1)
    base_height, base_width = height // upsampling_factor, width // upsampling_factor
    tensors[CONSTANT_INPUT_KEY] = torch.randn(channels[0], base_height, base_width)
    for index, (input_channels, output_channels) in enumerate(pairwise([channels[0], *channels])):
        weight_shapes = {
            UPSAMPLING_CONVOLUTION: (output_channels, input_channels, 3, 3),
            CONVOLUTION: (output_channels, output_channels, 3, 3),
            TO_RGB: (3, output_channels, 1, 1),
        }
        if index == 0:
            del weight_shapes[UPSAMPLING_CONVOLUTION]
        for layer, shape in weight_shapes.items():
            prefix = format_synthesis_layer(index, layer)
            # With zero RGB weights, a block can join the training late without changing the output.
            tensors[f"{prefix}.{WEIGHT}"] = torch.zeros(shape) if layer == TO_RGB else torch.randn(shape)
            tensors[f"{prefix}.{BIAS}"] = torch.zeros(shape[0])
            tensors[f"{prefix}.{AFFINE_WEIGHT}"] = 0.3 * torch.randn(shape[1], LATENT_SIZE)
            tensors[f"{prefix}.{AFFINE_BIAS}"] = torch.ones(shape[1])
            if layer != TO_RGB:
                tensors[f"{prefix}.{NOISE_STRENGTH}"] = torch.zeros(())
                tensors[f"{prefix}.{NOISE}"] = torch.randn(base_height * 2**index, base_width * 2**index)
    return tensors


def compute_muon_update(gradient: Tensor) -> Tensor:
    """Orthogonalize `gradient`, with an RMS of about 1 (Jordan et al. 2024). PyTorch's Muon needs fast bfloat16."""
    matrix = gradient.flatten(1)
    wide_matrix = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    wide_matrix = wide_matrix / (wide_matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram = wide_matrix @ wide_matrix.T
        wide_matrix = 3.4445 * wide_matrix + (2.0315 * gram @ gram - 4.775 * gram) @ wide_matrix
    update = wide_matrix if wide_matrix.shape == matrix.shape else wide_matrix.T
    return math.sqrt(wide_matrix.shape[1]) * update.reshape(gradient.shape)


def compute_reconstruction_loss(generated: Tensor, targets: Tensor) -> Tensor:
    """Return the L1 error of colors and of image gradients, which keeps edges sharp. `targets` are uint8."""
    targets = avg_pool2d(targets.movedim(3, 1) / 255, targets.shape[1] // generated.shape[1])
    difference = generated.movedim(3, 1) - targets
    return difference.abs().mean() + difference.diff(dim=2).abs().mean() + difference.diff(dim=3).abs().mean()


def train_generator(tensors: dict[str, Tensor], codes: Tensor, images: Tensor, step_count: int) -> None:
    """Train `tensors` in place to map `codes` to `images`: the hidden weight matrices by Muon, the rest by Adam."""
    parameters = {key: tensor.requires_grad_() for key, tensor in tensors.items() if not key.endswith(NOISE)}
    muon_momenta = {
        key: torch.zeros_like(parameter)
        for key, parameter in parameters.items()
        if key.endswith(WEIGHT) and not key.endswith(f"{TO_RGB}.{WEIGHT}")
    }
    lr_multipliers = {key: 1 / MAPPING_LR_MULTIPLIER if key.startswith("mapping") else 1 for key in parameters}
    adam_groups = [
        {"params": [parameter], "lr": ADAM_LR * lr_multipliers[key]}
        for key, parameter in parameters.items()
        if key not in muon_momenta
    ]

    def compute_lr_scale(step: int) -> float:
        return min((step + 1) / WARMUP_STEP_COUNT, 1 - step / step_count)

    optimizer = torch.optim.Adam(adam_groups, betas=(0.9, 0.99))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_lr_scale)
    for step in track_progress(range(step_count), "Training"):
        generator = StyleGAN2.from_tensors(tensors | {MEAN_LATENT_KEY: torch.zeros(LATENT_SIZE)})
        batch_indices = torch.randint(len(codes), (BATCH_SIZE,))
        layer_count = generator.layers - 2 if step < COARSE_STEP_FRACTION * step_count else generator.layers
        latents = generator.map_codes(codes[batch_indices])[:, None].expand(-1, layer_count, -1)
        compute_reconstruction_loss(generator(latents), images[batch_indices]).backward()
        muon_lr = MUON_LR * compute_lr_scale(step)
        for key, momentum in muon_momenta.items():
            parameter = parameters[key]
            if parameter.grad is not None:
                momentum.lerp_(parameter.grad, 0.08)
                update = compute_muon_update(parameter.grad.lerp(momentum, 0.92))  # Nesterov momentum of 0.92.
                parameter.data.sub_(update, alpha=muon_lr * lr_multipliers[key])
                parameter.grad = None
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()


def main(
    image_directory: Path,
    /,
    out: Path,
    size: tuple[int, int],
    channels: list[int],
    step_count: int = 6000,
    seed: int = 0,
) -> None:
    """Train a generator.

    Args:
        image_directory: Images of one kind of object with the same framing, center-cropped to the shape of `size`.
        out: The .safetensors file to write.
        size: The width and the height of the generated images.
        channels: The channel count of each block, from the coarsest. Each later block doubles the width and height.
        step_count: The number of batches of eight images.
        seed: The seed of the initial weights and of the order of the images.
    """
    check_output_file(out, [], [".safetensors"])
    if len(channels) < 2:
        raise SystemExit(f"--channels must list at least two blocks, got {channels}.")
    upsampling_factor = 2 ** (len(channels) - 1)
    if any(length % upsampling_factor for length in size):
        raise SystemExit(f"--size must be divisible by {upsampling_factor} for {len(channels)} blocks, got {size}.")
    torch.manual_seed(seed)
    with showing_progress():
        crops = [read_center_crop(path, *size) for path in track_progress(list_frames(image_directory), "Reading")]
        images = torch.from_numpy(np.stack(crops))
        del crops  # A second copy of the data set.
        codes_path = image_directory / "codes.npy"
        codes = torch.from_numpy(np.load(codes_path)).float() if codes_path.exists() else compute_pca_codes(images)
        if len(codes) != len(images):
            raise SystemExit(f"{codes_path} must have one row per image: {len(images)} images, got {len(codes)} rows.")
        tensors = initialize_tensors(codes.shape[1], *size, channels)
        train_generator(tensors, codes, images, step_count)
    with torch.no_grad(), write_atomically(out) as temporary_path:
        tensors[MEAN_LATENT_KEY] = StyleGAN2.from_tensors(tensors).mean_latent
        safetensors.torch.save_file({key: tensor.half() for key, tensor in tensors.items()}, temporary_path)


if __name__ == "__main__":
    tyro.cli(main)

"""GAN inversion: the latents whose generated image is closest to a photo."""

from functools import partial

import cv2
import numpy as np
import torch
from skimage.transform import SimilarityTransform
from torch import Tensor

from splatkin.arrays import Array
from splatkin.body import landmarks
from splatkin.compute.devices import to_device
from splatkin.errors import SplatkinError
from splatkin.inset.generator import GeneratorOutput
from splatkin.inset.latent_optimizer import LatentOptimizer, Source
from splatkin.inset.losses import Term, Weights, compute_masked_loss
from splatkin.inset.parts import PartLocator
from splatkin.inset.regions import resize_image
from splatkin.inset.stylegan import StyleGAN2
from splatkin.metrics.lpips import LPIPS
from splatkin.progress import track_progress

_REGULARIZER_WEIGHTS = Weights(to_mean=0.002, offsets=0.05)
_LEARNING_RATE = 0.1
# LPIPS costs far more than a small generator, so the first phases approach the solution with L1 alone.
_PHASE_TERMS = (Term(l1=1), Term(l1=1), Term(l1=1), Term(l1=1, lpips=0.3))
_MAX_LPIPS_SIZE_PX = 128


def align_to_generator(
    photo: Tensor, generator: StyleGAN2, kind: str, locator: PartLocator, *, photo_name: str, generator_name: str
) -> tuple[Tensor, Tensor]:
    """Warp `photo` so that its "face" or "body" (`kind`) lies where it does in the mean image of `generator`.

    Return the warped image and the mask of the pixels that `photo` covers, with the generator's size and device.
    The two names are for error messages.
    """
    mean_image = generator(generator.expand_latent(generator.mean_latent))
    photo_landmarks_px = _detect_landmarks(photo, kind, locator, photo_name)
    target_landmarks_px = _detect_landmarks(mean_image, kind, locator, f"the images of {generator_name}")
    warped = _warp_to_landmarks(photo, photo_landmarks_px, target_landmarks_px, *generator.size_px)
    return to_device(warped, generator.mean_latent.device)


def project_image(
    target: Tensor, mask: Tensor, generator: StyleGAN2, metric: LPIPS, steps_per_phase: int
) -> GeneratorOutput:
    """Fit latents to `target`, an (H, W, 3) image of the generator's size, where the (H, W) `mask` is set."""
    source = Source(generator, generator.expand_latent(generator.mean_latent), _REGULARIZER_WEIGHTS, _LEARNING_RATE)
    optimizer = LatentOptimizer(source, len(_PHASE_TERMS) * steps_per_phase)
    for term in track_progress(_PHASE_TERMS, "Projecting"):
        compute_loss = partial(_compute_projection_loss, target=target, mask=mask, term=term, metric=metric)
        optimizer.optimize_latents(compute_loss, steps_per_phase)
    return optimizer.generate_output()


def _compute_projection_loss(image: Tensor, target: Tensor, mask: Tensor, term: Term, metric: LPIPS) -> Tensor:
    lpips_downscale_factor = max(max(mask.shape) / _MAX_LPIPS_SIZE_PX, 1)
    l1_loss = compute_masked_loss(image, target, mask, Term(l1=term.l1), metric)
    lpips_loss = compute_masked_loss(image, target, mask, Term(lpips=term.lpips), metric, lpips_downscale_factor)
    return l1_loss + lpips_loss


def _detect_landmarks(image: Tensor, kind: str, locator: PartLocator, image_name: str) -> Array:
    if kind == "face" and (landmarks_px := locator.detect_face(image)) is not None:
        return landmarks_px
    if kind == "body" and (person := locator.detect_person(image)) is not None:
        return person.keypoints_px[landmarks.BODY]
    raise SplatkinError(f"Found no {kind} in {image_name}. It must be upright, fully visible and fairly large.")


def _warp_to_landmarks(
    photo: Tensor, landmarks_px: Array, target_landmarks_px: Array, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """Warp `photo` by the similarity that best maps `landmarks_px` to the targets. Return it with its coverage mask."""
    # Downscale first, or the warp would alias.
    downscale_factor = max(float(landmarks_px.std(0).sum() / target_landmarks_px.std(0).sum()), 1)
    downscaled = resize_image(photo, *(max(round(size / downscale_factor), 1) for size in photo.shape[1::-1]))
    landmarks_px = landmarks_px * np.divide(downscaled.shape[1::-1], photo.shape[1::-1])
    affine = SimilarityTransform.from_estimate(landmarks_px - 0.5, target_landmarks_px - 0.5).params[:2]
    warped = cv2.warpAffine(downscaled.numpy(force=True), affine, (width, height), borderMode=cv2.BORDER_REPLICATE)
    coverage = cv2.warpAffine(np.ones(downscaled.shape[:2], np.uint8), affine, (width, height))
    return torch.from_numpy(warped), torch.from_numpy(coverage > 0)

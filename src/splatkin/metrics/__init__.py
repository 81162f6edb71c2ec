"""Image similarity metrics and joint position errors. Images are (H, W, C) with values from 0 to 1."""

from splatkin.metrics.pixelwise import compute_psnr, compute_ssim

__all__ = ["compute_psnr", "compute_ssim"]

"""PSNR and SSIM agree with scikit-image."""

import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from splatkin.metrics import compute_psnr, compute_ssim


@pytest.mark.parametrize("noise_std", [0.02, 0.5])
def test_psnr_and_ssim_match_scikit_image(noise_std):
    torch.manual_seed(0)
    a = torch.rand(40, 53, 3).cumsum(0) / 40
    b = (a + noise_std * torch.randn_like(a)).clamp(0, 1)
    arrays = (a.double().numpy(), b.double().numpy())
    expected_psnr = peak_signal_noise_ratio(*arrays, data_range=1)
    # The last two options select the definition of Wang et al.
    expected_ssim = structural_similarity(
        *arrays, data_range=1, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert compute_psnr(a, b).item() == pytest.approx(expected_psnr, abs=1e-4)
    assert compute_ssim(a, b).item() == pytest.approx(expected_ssim, abs=1e-4)

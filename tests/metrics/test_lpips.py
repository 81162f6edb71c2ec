"""LPIPS matches the authors' package on each backbone, in values, maps and gradients."""

from functools import cache
from unittest import mock

import pytest
import skimage.data
import torch
from torch.nn.functional import conv2d, interpolate

from splatkin import LPIPS, SplatkinError
from splatkin.io.images import CompactImage
from splatkin.metrics.lazy_image import LazyImage
from splatkin.metrics.lpips import PatchLoss, Weights
from splatkin.metrics.lpips.metric import _iter_tile_spans, _limit_tile_size, sum_upsampled_taps
from splatkin.metrics.lpips.winograd import WinogradConv
from splatkin_dev.lpips_peer import get_backbone_weights, get_linear_weights, load_reference_lpips

NETS = ["alex", "vgg", "squeeze"]


@cache
def get_weights(net):
    """VGG has the published weights. The other backbones cannot be downloaded everywhere, so theirs are random."""
    if net == "vgg":
        return Weights.load_published(net)
    torch.manual_seed(0)
    model = load_reference_lpips(net)
    return Weights(net, get_backbone_weights(model), get_linear_weights(model), "test")


@cache
def get_metric(net, variant="standard", **options):
    return LPIPS(variant=variant, weights=get_weights(net), **options)


@cache
def get_reference(net, **options):
    return load_reference_lpips(net, get_weights(net).backbone, **options)


def make_image_pair(height, width, count=2):
    """Return two batches (count, 3, height, width). Noise removes ties, which max pooling may break differently."""
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    images = interpolate(torch.cat([photo, photo.flip(3)])[:count], (height, width), mode="area")
    noise = torch.rand(2, *images.shape, generator=torch.Generator().manual_seed(0))
    return images.lerp(noise[0], 0.02), images.roll(1, 3).lerp(noise[1], 0.1)


@pytest.mark.parametrize(("kernel_size", "padding"), [(1, 0), (2, 0), (3, 0), (3, 1), (5, 2)])
@pytest.mark.parametrize("shape", [(1, 5, 6), (2, 9, 7), (3, 41, 38)])
def test_winograd_convolution_matches_conv2d(kernel_size, padding, shape):
    torch.manual_seed(0)
    weight = torch.randn(80, 144, kernel_size, kernel_size)
    bias = torch.randn(80)
    inputs = torch.randn(*shape, 144).requires_grad_()
    expected_outputs = conv2d(inputs.permute(0, 3, 1, 2), weight, bias, padding=padding).relu().permute(0, 2, 3, 1)
    d_outputs = torch.randn(expected_outputs.shape)
    [expected_gradient] = torch.autograd.grad(expected_outputs, inputs, d_outputs)

    convolution = WinogradConv(weight, bias, padding)
    outputs = convolution(inputs.detach().numpy())
    gradient = convolution.transpose()(d_outputs.numpy(), expected_outputs.detach().contiguous().numpy())
    for actual, expected in ((outputs, expected_outputs), (gradient, expected_gradient)):
        assert (torch.from_numpy(actual) - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("size", [None, (67, 90)], ids=["minimum", "67x90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "pytorch"])
def test_lpips_values_and_gradients_match_reference(net, size, dtype):
    metric = get_metric(net)
    height, width = size or (metric.min_size_px, metric.min_size_px)
    images = [batch.requires_grad_() for batch in make_image_pair(height, width)]
    expected = get_reference(net)(*images, normalize=True).flatten()
    d_distances = torch.tensor([1.0, -2.0])
    expected_gradients = torch.autograd.grad(expected @ d_distances, images)
    for differentiable_indices in ([0], [1], [0, 1]):
        inputs = [batch if index in differentiable_indices else batch.detach() for index, batch in enumerate(images)]
        actual = metric(*(batch.to(dtype) for batch in inputs)).float()
        assert torch.allclose(actual, expected, rtol=1e-4)
        gradients = torch.autograd.grad(actual @ d_distances, [images[index] for index in differentiable_indices])
        for index, gradient in zip(differentiable_indices, gradients, strict=True):
            assert (gradient - expected_gradients[index]).norm() < 0.01 * expected_gradients[index].norm()


@pytest.mark.parametrize("net", NETS)
def test_lpips_variants_and_maps_match_reference(net):
    a, b = make_image_pair(70, 51)
    expected_unscaled = get_reference(net)(a, b).flatten()
    expected_uncalibrated = get_reference(net, lpips=False)(a, b, normalize=True).flatten()
    expected_map = get_reference(net, spatial=True)(a, b, normalize=True)[:, 0]
    assert torch.allclose(get_metric(net, "unscaled")(a, b), expected_unscaled, rtol=1e-4)
    assert torch.allclose(get_metric(net, "uncalibrated")(a, b), expected_uncalibrated, rtol=1e-4)
    assert torch.allclose(get_metric(net).map(a, b), expected_map, atol=1e-4)


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("size", [(40, 403), (390, 33)])
def test_tiling_along_one_axis_preserves_map(net, size):
    a, b = make_image_pair(*size)
    assert len(list(_iter_tile_spans(max(size), tile_size_px=64))) == 3
    assert torch.allclose(get_metric(net, tile_size_px=64).map(a, b), get_metric(net).map(a, b), atol=2e-5)


@pytest.mark.parametrize("net", NETS)
def test_lazy_images_with_identical_tiles_match_reference(net):
    a = (255 * make_image_pair(35, 701, count=1)[0]).byte()
    b = a.clone()
    b[..., 180:200] //= 2  # The last tiles are identical.
    lazy_a, lazy_b = (LazyImage(CompactImage(image[0].permute(1, 2, 0).numpy()), image.device) for image in (a, b))
    tap_maps = get_metric(net, tile_size_px=64).compute_tap_maps(lazy_a, lazy_b)
    expected = get_reference(net, spatial=True)(a / 255, b / 255, normalize=True)[:, 0]
    assert torch.allclose(sum_upsampled_taps(tap_maps, 35, 701), expected, atol=1e-4)


def test_tiling_preserves_gradient():
    a, b = (images.double() for images in make_image_pair(20, 403, count=1))
    tiled, untiled = (
        torch.autograd.grad(metric(a.requires_grad_(), b), a)[0]
        for metric in (get_metric("squeeze", tile_size_px=64), get_metric("squeeze"))
    )
    torch.testing.assert_close(tiled, untiled)


def test_tiles_shrink_only_for_large_images():
    assert _limit_tile_size(1080, 1920, 1088) == 1088
    assert _limit_tile_size(6000, 8000, 1088) < 600


def test_tiling_along_both_axes_preserves_map():
    a, b = make_image_pair(330, 301, count=1)
    assert torch.allclose(get_metric("squeeze", tile_size_px=64).map(a, b), get_metric("squeeze").map(a, b), atol=2e-5)


@pytest.mark.parametrize("net", NETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gradients_are_finite_for_black_images_identical_images_and_zero_features(net, dtype):
    weights = get_weights(net)
    inactive_backbone = {name: tensor - 100 * name.endswith("bias") for name, tensor in weights.backbone.items()}
    photo = make_image_pair(32, 32, count=1)[0][0].to(dtype)
    black = 0 * photo
    for metric in (get_metric(net), LPIPS(weights=Weights(net, inactive_backbone, weights.linear, "test"))):
        for a, b in ((black, black), (photo, photo), (black, photo)):
            image = a.clone().requires_grad_()
            distance = metric(image, b)
            [gradient] = torch.autograd.grad(distance, image)
            assert gradient.isfinite().all()
            if a.equal(b):
                assert distance == 0
                assert not gradient.any()


def test_lpips_accepts_both_layouts_batch_dimensions_and_targets():
    metric = LPIPS()
    a, b = make_image_pair(32, 40)
    expected = metric(a, b)
    assert torch.allclose(metric(a[1].permute(1, 2, 0), b[1]), expected[1], rtol=1e-4)
    assert torch.allclose(metric(a.expand(3, -1, -1, -1, -1), b.expand(3, -1, -1, -1, -1)), expected.expand(3, 2))
    assert torch.allclose(metric(a, metric.target(b)), expected)


def test_label_names_backbone_variant_and_origin():
    assert LPIPS().label == "LPIPS (vgg, standard)"
    assert get_metric("alex", "unscaled").label == "LPIPS (alex, unscaled, test)"


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda image: 2 * image - 1, "from 0 to 1"),
        (lambda image: 255 * image, "from 0 to 1"),
        (lambda image: image.index_fill(2, torch.tensor(5), torch.nan), "from 0 to 1"),
        (lambda image: (255 * image).byte(), "floating-point"),
        (lambda image: image[:, :1], "RGB"),
        (lambda image: image[:, :, :15], "at least 16 pixels"),
        (lambda image: image[:, :, :31], "same shape"),
    ],
)
def test_lpips_rejects_invalid_images(make_invalid, message):
    a, b = make_image_pair(32, 32)
    for arguments in ((make_invalid(a), b), (a, make_invalid(b))):
        with pytest.raises(ValueError, match=message):
            get_metric("vgg")(*arguments)


def test_lpips_rejects_invalid_options():
    with pytest.raises(SplatkinError, match="Choose from alex"):
        LPIPS("resnet")
    with pytest.raises(SplatkinError, match="Choose from standard"):
        LPIPS(variant="linear")
    with pytest.raises(ValueError, match="tile_size_px"):
        LPIPS(tile_size_px=0)


def test_lpips_rejects_target_of_another_instance():
    a, b = make_image_pair(32, 32)
    with pytest.raises(ValueError, match="another LPIPS"):
        get_metric("vgg")(a, get_metric("vgg", "unscaled").target(b))


def test_patch_loss_covers_mask_and_caches_target_features():
    image, target = (batch[0].permute(1, 2, 0) for batch in make_image_pair(96, 128))
    mask = torch.zeros(96, 128)
    mask[:, 100:] = 1
    metric = get_metric("vgg")
    loss = PatchLoss(metric, target, crop_size_px=32, crop_count=3, center_weights=mask)
    expected = [metric(image[window], target[window]) for window in loss.windows]

    with mock.patch.object(metric, "extract_features", wraps=metric.extract_features) as extract_features:
        actual = torch.stack([loss(image.requires_grad_()) for _ in range(6)])
    assert torch.allclose(actual, torch.stack(2 * expected), rtol=1e-4)
    assert sum(len(call.args[0]) for call in extract_features.call_args_list) == 6 + 3
    has_gradient = torch.autograd.grad(actual.sum(), image)[0].any(2)
    assert not has_gradient[:, :84].any()
    assert has_gradient[:32].any()
    assert has_gradient[64:].any()


def test_lpips_on_gpu_matches_cpu(gpu):
    if gpu.type != "cuda":
        pytest.skip("No GPU is available; the float64 tests cover the same code path")
    a, b = make_image_pair(67, 90)
    metric = get_metric("vgg")
    assert torch.allclose(metric(a.to(gpu), b.to(gpu)).cpu(), metric(a, b), atol=1e-3)

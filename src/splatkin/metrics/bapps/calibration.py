"""Train LPIPS weights on 2AFC judgments."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, softplus

from splatkin.errors import SplatkinError
from splatkin.metrics.bapps.layout import Judgments
from splatkin.metrics.lpips.backbones import BACKBONES, compute_squared_differences, extract_features
from splatkin.metrics.lpips.metric import LPIPS, normalize_images
from splatkin.metrics.lpips.weights import Weights, load_published_backbone
from splatkin.option_types import Net, Regime
from splatkin.progress import track_progress

# Maps N triplet indices to the input (2, N, channels of all taps) of the linear layer, after dropout.
_DifferenceFunction = Callable[[Tensor], Tensor]

_BATCH_SIZE = 50
_MICROBATCH_SIZE = 10  # Triplets whose backbone activations are in memory at once.
_ADAM_BETAS = (0.5, 0.999)


def train_lpips_weights(
    judgments: Judgments,
    net: Net,
    regime: Regime,
    epoch_count: int,
    learning_rate: float,
    seed: int,
    device: torch.device,
) -> Weights:
    """Train on `judgments` with the paper's loss, optimizer and learning rate schedule.

    With `regime` "lin" the pretrained backbone is frozen, with "tune" it is fine-tuned, and with "scratch" it is
    trained from a random initialization.
    """
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        backbone = _initialize_backbone(net) if regime == "scratch" else load_published_backbone(net)
        channel_counts = BACKBONES[net].tap_channels
        linear = torch.cat([torch.full((count,), 0.5 / count**0.5) for count in channel_counts])
        linear = linear.to(device).requires_grad_()
        confidence_network = nn.Sequential(
            nn.Linear(5, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1)
        ).to(device)
        if regime == "lin":
            compute_differences = _make_cached_difference_function(judgments, net, backbone, device)
            microbatch_size = _BATCH_SIZE
            backbone_parameters = []
        else:
            backbone = {name: tensor.to(device).requires_grad_() for name, tensor in backbone.items()}
            compute_differences = _make_trainable_difference_function(judgments, net, backbone, device)
            microbatch_size = _MICROBATCH_SIZE
            backbone_parameters = list(backbone.values())

        parameters = [linear, *confidence_network.parameters(), *backbone_parameters]
        optimizer = torch.optim.Adam(parameters, learning_rate, betas=_ADAM_BETAS, fused=True)
        batches = [batch for _ in range(epoch_count) for batch in torch.randperm(len(judgments)).split(_BATCH_SIZE)]
        for step, batch in enumerate(track_progress(batches, "Calibrating")):
            # Constant for the first half of training, then a linear decay to zero.
            optimizer.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - step / len(batches)))
            optimizer.zero_grad()
            for indices in batch.split(microbatch_size):
                distances_p0, distances_p1 = compute_differences(indices) @ linear
                logits = _predict_logits(confidence_network, distances_p0, distances_p1)
                targets = judgments.vote_fractions[indices].to(device)
                loss = binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(batch)
                loss.backward()
            optimizer.step()
            linear.detach().clamp_(min=0)

    if not all(tensor.isfinite().all() for tensor in (linear, *backbone_parameters)) or not linear.any():
        raise SplatkinError(
            f"Calibration failed: the weights became non-finite or all zero at rate {learning_rate:g}. Lower the rate."
        )
    return Weights(
        net=net,
        backbone={name: tensor.detach().cpu() for name, tensor in backbone.items()},
        linear=[weight.clone() for weight in linear.detach().cpu().split(channel_counts)],
        origin=regime,
    )


def _predict_logits(confidence_network: nn.Module, distances_p0: Tensor, distances_p1: Tensor) -> Tensor:
    """Return the log odds (N,) that an observer judges p1 closer to the reference than p0.

    The paper's network outputs the log odds directly, so it can learn to prefer the larger distance, which inverts the
    metric. Here `confidence_network` predicts only their magnitude, and the distances determine the sign.
    """
    inputs = [
        distances_p0,
        distances_p1,
        distances_p0 - distances_p1,
        distances_p0 / (distances_p1 + 0.1),
        distances_p1 / (distances_p0 + 0.1),
    ]
    confidence = 10 * softplus(confidence_network(torch.stack(inputs, 1))[:, 0])
    return confidence * (distances_p0 - distances_p1) / (distances_p0 + distances_p1 + 0.1)


def _initialize_backbone(net: Net) -> dict[str, Tensor]:
    return {
        name: nn.init.kaiming_normal_(torch.empty(shape)) if len(shape) > 1 else torch.zeros(shape)
        for name, shape in BACKBONES[net].get_parameter_shapes().items()
    }


def _compute_triplet_differences(features: list[Tensor]) -> list[Tensor]:
    """Return squared differences (2, N, pixels, C) per tap, from the `features` of N references, N p0 and N p1."""
    triplets = (tap.flatten(1, 2).unflatten(0, (3, -1)) for tap in features)
    return [compute_squared_differences(triplet[:1], triplet[1:]) for triplet in triplets]


def _make_trainable_difference_function(
    judgments: Judgments, net: Net, backbone: dict[str, Tensor], device: torch.device
) -> _DifferenceFunction:
    """Return a function that runs `backbone` on every call, with gradients."""

    def compute_differences(indices: Tensor) -> Tensor:
        inputs = normalize_images(judgments.read_patches(indices.tolist()).flatten(0, 1).to(device))
        differences = _compute_triplet_differences(extract_features(BACKBONES[net], backbone, inputs))
        return torch.cat([dropout(tap, 0.5).mean(2) for tap in differences], 2)

    return compute_differences


@torch.no_grad()
def _make_cached_difference_function(
    judgments: Judgments, net: Net, backbone: dict[str, Tensor], device: torch.device
) -> _DifferenceFunction:
    """Run the frozen `backbone` once on all `judgments`, and return a function that samples from the results.

    A distance sums thousands of terms that dropout doubles or zeroes, so Gaussian noise of equal variance replaces it.
    """
    channel_counts = BACKBONES[net].tap_channels
    metric = LPIPS(weights=Weights(net, backbone, [torch.ones(count) for count in channel_counts], None))
    means, stds = torch.empty(2, 2, len(judgments), sum(channel_counts), dtype=torch.bfloat16, device=device)
    starts = range(0, len(judgments), _MICROBATCH_SIZE)
    batches = zip(starts, judgments.iter_batches(_MICROBATCH_SIZE), strict=True)
    for start, patches in track_progress(batches, "Reading patches", len(starts)):
        differences = _compute_triplet_differences(metric.extract_features(patches.flatten(0, 1).to(device)))
        rows = slice(start, start + _MICROBATCH_SIZE)
        means[:, rows] = torch.cat([tap.mean(2) for tap in differences], 2)
        stds[:, rows] = torch.cat([tap.square_().sum(2).sqrt() / tap.shape[2] for tap in differences], 2)

    def sample_differences(indices: Tensor) -> Tensor:
        mean = means[:, indices].float()
        return mean.addcmul_(stds[:, indices].float(), torch.randn_like(mean))

    return sample_differences

"""A multiresolution hash encoding of the body surface, followed by a small MLP."""

from dataclasses import dataclass
from itertools import pairwise, product

import torch
from torch import Tensor

from splatkin.avatar.interpolation import Interpolation
from splatkin.avatar.surface_sampling import SurfaceSamples

_HASH_PRIMES = torch.tensor([1, 2654435761, 805459861])
_CELL_CORNERS = torch.tensor(list(product((0, 1), repeat=3)))
_BASE_RESOLUTION = 4
_CURVATURE_SCALE_M = 0.02
# Querying below the surface separates surfaces that face each other: two fingers, the thighs, the lips.
_QUERY_DEPTH_CELLS = 0.5
_INITIAL_TABLE_STD = 1e-4


@dataclass(frozen=True)
class HashGridConfig:
    """The size of a hash field. Level k has `4 * growth**k` cells along the body's longest side."""

    levels: int
    """The number of resolution levels."""
    growth: float
    """The ratio of the resolutions of consecutive levels."""
    features: int
    """The number of features per level."""
    entries: int
    """The maximum number of table entries per level."""
    hidden: tuple[int, ...]
    """The widths of the MLP's hidden layers."""


@dataclass(frozen=True, eq=False)
class HashField:
    """A hash field over fixed query points.

    The points never move, so their cell corners and trilinear weights are computed once, and the table keeps only the
    entries that some point uses.
    """

    lookup: Interpolation  # One row per point and level.
    geometry_features: Tensor  # (N, 4): normal and curvature
    table: Tensor  # (entries, features)
    layers: list[Tensor]  # The MLP's weight matrices.

    @staticmethod
    def from_samples(samples: SurfaceSamples, config: HashGridConfig, output_size: int) -> "HashField":
        """Return a field over `samples` whose `output_size` outputs are initially zero."""
        lookup = _build_lookup(samples, config)
        curvature_features = (_CURVATURE_SCALE_M * samples.curvatures[:, None]).tanh()
        geometry_features = torch.cat([samples.normals, curvature_features], 1)
        generator = torch.Generator().manual_seed(0)
        input_size = config.levels * config.features + geometry_features.shape[1]
        widths = (input_size, *config.hidden)
        hidden_layers = [
            torch.randn(fan_in, fan_out, generator=generator) * (2 / fan_in) ** 0.5
            for fan_in, fan_out in pairwise(widths)
        ]
        entry_count = len(lookup.node_starts)
        table = _INITIAL_TABLE_STD * torch.randn(entry_count, config.features, generator=generator)
        return HashField(lookup, geometry_features, table, [*hidden_layers, torch.zeros(widths[-1], output_size)])

    def __call__(self) -> Tensor:
        """Return the outputs (N, output_size) at all query points."""
        encodings = self.lookup(self.table).view(len(self.geometry_features), -1)
        activations = torch.cat([encodings, self.geometry_features], 1)
        for layer in self.layers[:-1]:
            activations = (activations @ layer).relu_()
        return activations @ self.layers[-1]


def _build_lookup(samples: SurfaceSamples, config: HashGridConfig) -> Interpolation:
    """Return the trilinear interpolation from the used hash entries of all levels to each sample and level."""
    lower_bound = samples.positions.amin(0)
    unit_positions = (samples.positions - lower_bound) / (samples.positions.amax(0) - lower_bound).max()
    level_entries = []
    level_weights = []
    entry_count = 0
    for level in range(config.levels):
        resolution = _BASE_RESOLUTION * config.growth**level
        coordinates = unit_positions * resolution - _QUERY_DEPTH_CELLS * samples.normals + 1
        x, y, z = ((coordinates.long()[:, None] + _CELL_CORNERS) * _HASH_PRIMES).unbind(2)
        used_hashes, entries = ((x ^ y ^ z) % config.entries).unique(return_inverse=True)
        level_entries.append((entries + entry_count).int())
        fractions = coordinates.frac()[:, None]
        level_weights.append(torch.where(_CELL_CORNERS == 1, fractions, 1 - fractions).prod(2))
        entry_count += len(used_hashes)
    return Interpolation.from_weights(
        torch.stack(level_entries, 1).flatten(0, 1), torch.stack(level_weights, 1).flatten(0, 1), entry_count
    )

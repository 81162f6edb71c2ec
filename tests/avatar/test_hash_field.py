"""The precomputed lookup is a trilinear hash encoding, and it separates surfaces that face each other."""

from dataclasses import replace

import torch
from torch.nn.functional import grid_sample, normalize

from splatkin.avatar.hash_field import HashField, HashGridConfig
from splatkin.avatar.surface_sampling import SurfaceSamples


def make_samples(positions, normals):
    count = len(positions)
    return SurfaceSamples(
        positions, normals, torch.ones(count), torch.zeros(count), torch.ones(count, 1), torch.zeros(0, 3, 0)
    )


def test_lookup_interpolates_each_level_trilinearly():
    """Samples on the grid's lattice read the corner values, from which `grid_sample` predicts the other samples."""
    torch.manual_seed(0)
    lattice = torch.cartesian_prod(*[torch.linspace(0, 1, 9)] * 3)
    queries = torch.rand(300, 3)
    positions = torch.cat([lattice, queries])
    samples = make_samples(positions, 0 * positions)
    config = HashGridConfig(levels=2, growth=2.0, features=4, entries=2**17, hidden=(8,))
    field = HashField.from_samples(samples, config, 3)
    features = field.lookup(torch.randn_like(field.table)).view(len(positions), 8)
    volume = features[: len(lattice)].T.reshape(1, 8, 9, 9, 9)
    expected = grid_sample(volume, (2 * queries - 1).flip(1)[None, None, None], align_corners=True)[0, :, 0, 0].T
    torch.testing.assert_close(features[len(lattice) :], expected, atol=1e-4, rtol=0)
    assert not field().any()
    small_config = replace(config, entries=50, hidden=())
    assert len(HashField.from_samples(samples, small_config, 3).table) <= 100


def test_field_separates_coincident_surfaces_by_normal():
    torch.manual_seed(0)
    positions = (torch.rand(300, 3) * torch.tensor([1, 1, 0])).repeat(2, 1)
    signs = torch.tensor([1.0, -1]).repeat_interleave(300)[:, None]
    samples = make_samples(positions, normalize(signs * torch.tensor([0, 0, 1.0])))
    targets = signs * torch.sin(12 * positions[:, :1])

    def fit_field(field):
        """Return the final loss."""
        optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in (field.table, *field.layers)], 0.02)
        for _ in range(150):
            optimizer.zero_grad()
            loss = (field() - targets).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    config = HashGridConfig(levels=3, growth=2.0, features=2, entries=2**12, hidden=(16,))
    assert fit_field(HashField.from_samples(samples, config, 1)) < 0.01
    assert fit_field(HashField.from_samples(replace(samples, normals=0 * positions), config, 1)) > 0.3

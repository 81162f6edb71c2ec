"""Sparse interpolation agrees with the equivalent dense matrix."""

import torch

from splatkin.avatar.interpolation import Interpolation


def test_interpolation_is_weighted_mean_with_transpose_as_gradient():
    torch.manual_seed(0)
    nodes = torch.cat([torch.rand(30, 3), torch.full((1, 3), 50.0)])  # No splat uses the last node.
    interpolation = Interpolation.from_nearest_nodes(nodes, torch.rand(200, 3))
    dense = torch.zeros(200, 31).scatter(1, interpolation.nodes.long(), interpolation.weights)
    values = torch.randn(31, 3, requires_grad=True)
    d_outputs = torch.randn(200, 3)
    torch.testing.assert_close(interpolation(torch.ones(31, 3)), torch.ones(200, 3))
    torch.testing.assert_close(interpolation(values), dense @ values)
    torch.testing.assert_close(torch.autograd.grad(interpolation(values), values, d_outputs)[0], dense.T @ d_outputs)

"""Sparse linear interpolation to splats from shared nodes: surface points, or the corners of a grid."""

from dataclasses import dataclass
from typing import Any

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import embedding_bag

from splatkin.arrays import check_shapes

_NEIGHBOR_COUNT = 4
_MIN_WEIGHT = 1e-6  # Keeps the sum positive when all neighbors are equally far.


@dataclass(frozen=True, eq=False)
class Interpolation:
    """A sparse (N splats, M nodes) matrix, stored by rows and by columns so that both passes only gather."""

    nodes: Tensor  # (N, K) int32 node indices
    weights: Tensor  # (N, K)
    splats_by_node: Tensor  # (N K,): splat indices, sorted by node
    weights_by_node: Tensor  # (N K,)
    node_starts: Tensor  # (M,): each node's first index into the previous two

    @staticmethod
    def from_weights(nodes: Tensor, weights: Tensor, node_count: int) -> "Interpolation":
        """Build the matrix from each splat's node indices `nodes` (N, K) and their `weights` (N, K)."""
        check_shapes(nodes=(nodes, "N K"), weights=(weights, "N K"))
        if not nodes.numel():
            raise ValueError(f"nodes must not be empty, got shape {tuple(nodes.shape)}")
        if not 0 <= nodes.min() <= nodes.max() < node_count:
            raise ValueError(
                f"node indices must be from 0 to {node_count - 1}, got {nodes.min().item():g} to {nodes.max().item():g}"
            )
        sorted_nodes, order = nodes.int().flatten().sort(stable=True)
        return Interpolation(
            nodes=nodes.int().contiguous(),
            weights=weights.contiguous(),
            splats_by_node=(order // nodes.shape[1]).int(),
            weights_by_node=weights.flatten()[order],
            node_starts=torch.searchsorted(sorted_nodes, torch.arange(node_count, dtype=torch.int32), out_int32=True),
        )

    @staticmethod
    def from_nearest_nodes(node_features: Tensor, splat_features: Tensor) -> "Interpolation":
        """Interpolate each row of `splat_features` (N, C) from its nearest rows of `node_features` (M, C)."""
        neighbors = KDTree(node_features).query(splat_features, _NEIGHBOR_COUNT + 1, workers=-1)
        distances, nodes = map(torch.from_numpy, neighbors)
        # Weights reach zero at the nearest excluded node, so the interpolated field is continuous.
        weights = (1 - distances[:, :-1] / distances[:, -1:]).square().float() + _MIN_WEIGHT
        return Interpolation.from_weights(nodes[:, :-1], weights / weights.sum(1, keepdim=True), len(node_features))

    def __call__(self, node_values: Tensor) -> Tensor:
        """Interpolate `node_values` (M, C) to the splats, giving (N, C)."""
        return _Interpolate.apply(node_values, self)


class _Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node_values: Tensor, matrix: Interpolation) -> Tensor:
        ctx.matrix = matrix
        values = node_values.detach().contiguous()
        return embedding_bag(matrix.nodes, values, mode="sum", per_sample_weights=matrix.weights)

    @staticmethod
    def backward(ctx: Any, d_splat_values: Tensor) -> tuple[Tensor, None]:
        matrix: Interpolation = ctx.matrix
        d_node_values = embedding_bag(
            matrix.splats_by_node,
            d_splat_values.contiguous(),
            matrix.node_starts,
            mode="sum",
            per_sample_weights=matrix.weights_by_node,
        )
        return d_node_values, None

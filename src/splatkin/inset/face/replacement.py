"""Replace some of an avatar's splats with new ones, which deform and shade like the old splats around them."""

from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from splatkin.avatar import Avatar
from splatkin.avatar.interpolation import Interpolation
from splatkin.splat import Shading, SkinWeights, Splats

_NEIGHBOR_COUNT = 24
_KERNEL_WIDTH_M = 0.004


def replace_splats(avatar: Avatar, parent_indices: Tensor, child_counts: Tensor, children: Splats) -> Avatar:
    """Replace the splat at each of `parent_indices` with its `child_counts` consecutive entries of `children`.

    Children take their parent's position in the order, because the splats that expressions move must come first.
    """
    old_means = avatar.splats.means
    repeat_counts = torch.ones(len(old_means), dtype=torch.long).index_put((parent_indices,), child_counts)
    source_indices = torch.repeat_interleave(repeat_counts)  # The old index of each splat of the result.
    is_child = torch.isin(source_indices, parent_indices)
    distances_m, neighbor_indices = map(
        torch.from_numpy, KDTree(old_means).query(children.means, min(_NEIGHBOR_COUNT, len(old_means)), workers=-1)
    )
    neighbor_weights = (-((distances_m / _KERNEL_WIDTH_M) ** 2)).softmax(1).float()

    def merge_values(old_values: Tensor, child_values: Tensor) -> Tensor:
        return old_values[source_indices].index_put((is_child,), child_values)

    def interpolate_values(old_values: Tensor) -> Tensor:
        """Give each child a weighted mean of its old neighbors' values.

        With their parent's values alone, children would show the old splats as blotches, and tear apart in motion.
        """
        blended = embedding_bag(
            neighbor_indices, old_values.flatten(1), mode="sum", per_sample_weights=neighbor_weights
        )
        return merge_values(old_values, blended.view(-1, *old_values.shape[1:]))

    splats = Splats(
        means=merge_values(avatar.splats.means, children.means),
        quats_wxyz=merge_values(avatar.splats.quats_wxyz, children.quats_wxyz),
        scales=merge_values(avatar.splats.scales, children.scales),
        opacities=merge_values(avatar.splats.opacities, children.opacities),
        colors=merge_values(avatar.splats.colors, children.colors),
    )

    dense_weights = avatar.skin.to_dense(len(avatar.skeleton.parents))
    child_skin = SkinWeights.from_dense(interpolate_values(dense_weights)[is_child])
    skin = SkinWeights(
        merge_values(avatar.skin.joints, child_skin.joints), merge_values(avatar.skin.weights, child_skin.weights)
    )

    shading = avatar.shading
    if shading:
        if len(shading.sh_coefficients):
            sh_coefficients = interpolate_values(shading.sh_coefficients.transpose(0, 1)).transpose(0, 1)
        else:
            sh_coefficients = shading.sh_coefficients[:, source_indices]
        normals = interpolate_values(shading.normals)
        shading = Shading(normals, sh_coefficients, shading.light, shading.gains[source_indices])

    correctives = avatar.correctives
    if correctives:
        old_interpolation = correctives.to_splats
        to_splats = Interpolation.from_weights(
            old_interpolation.nodes[source_indices],
            old_interpolation.weights[source_indices],
            len(old_interpolation.node_starts),
        )
        correctives = replace(correctives, to_splats=to_splats)

    basis = avatar.expression_basis
    if basis is not None and basis.numel():
        padded_basis = pad(basis, (0, 0, 0, 0, 0, len(old_means) - len(basis)))
        basis = interpolate_values(padded_basis)[source_indices < len(basis)]
    return replace(avatar, splats=splats, skin=skin, shading=shading, correctives=correctives, expression_basis=basis)

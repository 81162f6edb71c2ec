"""UV unwrapping: split a surface into planar charts, and pack them into a square texture atlas."""

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from splatkin.body import JOINT_NAMES, PARENTS
from splatkin.body.model import compute_area_vectors
from splatkin.export.mesh.surface import Surface

ATLAS_SIZE_PX = 2048
GUTTER_PX = 3

_PROJECTION_AXES = torch.cat([torch.eye(3), -torch.eye(3)])
_NORMAL_SMOOTHING_STEP_COUNT = 6  # Without smoothing, each cloth fold would become a chart.
_MIN_PROJECTION_COSINE = 0.15  # A triangle is not projected along an axis that would flip or collapse it.
_GRAZING_AXIS_PENALTY = 9
# Charts are split between these body parts, because a chart of the whole body packs poorly. Each part is named by its
# root joint, and every other joint is in its parent's part.
_PART_ROOTS = ("pelvis", "head", "left_shoulder", "right_shoulder", "left_hip", "right_hip")
_HEAD_PART = _PART_ROOTS.index("head")
_HEAD_TEXEL_DENSITY = 1.6  # Relative to the other parts.
_MAX_PACKING_ATTEMPTS = 200
_PACKING_SHRINK_FACTOR = 0.97


def _find_part(joint: int) -> int:
    name = JOINT_NAMES[joint]
    return _PART_ROOTS.index(name) if name in _PART_ROOTS else _find_part(PARENTS[joint])


_PART_BY_JOINT = torch.tensor([_find_part(joint) for joint in range(len(PARENTS))])


def build_atlas(surface: Surface, normals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unwrap `surface`, whose vertices have (V, 3) `normals`. Vertices on chart boundaries are duplicated.

    A chart is a connected patch of one body part that faces along one axis, and is projected along that axis.
    Returns the (U,) source vertex of each new vertex, the (T, 3) reindexed triangles, and (U, 2) UVs in pixels.
    """
    triangles = surface.triangles
    vertex_count = len(normals)
    parts = _PART_BY_JOINT[surface.skin.joints[triangles[:, 0], 0]]
    labels = len(_PROJECTION_AXES) * parts + _choose_projection_axes(surface, normals)
    triangle_charts = _find_charts(triangles, labels, vertex_count)

    vertex_keys, new_triangles = (triangle_charts[:, None] * vertex_count + triangles).unique(return_inverse=True)
    vertex_charts = vertex_keys // vertex_count
    source_vertices = vertex_keys % vertex_count
    chart_labels = torch.zeros(int(triangle_charts.max()) + 1, dtype=torch.long).scatter(0, triangle_charts, labels)
    vertex_labels = chart_labels[vertex_charts, None]

    # A label modulo 3 is the coordinate that the projection drops.
    uvs_m = surface.vertices[source_vertices].gather(1, (vertex_labels + torch.tensor([1, 2])) % 3)
    densities = torch.where(vertex_labels // len(_PROJECTION_AXES) == _HEAD_PART, _HEAD_TEXEL_DENSITY, 1)
    return source_vertices, new_triangles, _pack_charts(uvs_m * densities, vertex_charts)


def _choose_projection_axes(surface: Surface, normals: Tensor) -> Tensor:
    """Return, for each triangle, the index of the projection axis that is closest to its smoothed normal."""
    triangles = surface.triangles
    for _ in range(_NORMAL_SMOOTHING_STEP_COUNT):
        neighbor_normals = normals[triangles.roll(1, 1).flatten()]
        normals = normalize(normals.index_add(0, triangles.flatten(), neighbor_normals), dim=1)
    face_cosines = normalize(compute_area_vectors(surface.vertices, triangles), dim=1) @ _PROJECTION_AXES.T
    smoothed_cosines = normals[triangles].mean(1) @ _PROJECTION_AXES.T
    return (smoothed_cosines - _GRAZING_AXIS_PENALTY * (face_cosines < _MIN_PROJECTION_COSINE)).argmax(1)


def _find_charts(triangles: Tensor, labels: Tensor, vertex_count: int) -> Tensor:
    """Return each triangle's chart index. Triangles with equal `labels` that share an edge are in the same chart."""
    triangle_count = len(triangles)
    edges = torch.stack([triangles, triangles.roll(1, 1)], 2).sort(2).values
    edge_keys = (edges[:, :, 0] * vertex_count + edges[:, :, 1]) * (labels.max() + 1) + labels[:, None]

    # A bipartite graph: the triangles are the first nodes, and the distinct pairs of edge and label follow them.
    triangle_nodes = np.arange(triangle_count).repeat(3)
    edge_nodes = triangle_count + edge_keys.unique(return_inverse=True)[1].flatten().numpy()
    node_count = 4 * triangle_count
    graph = coo_array((np.ones(3 * triangle_count), (triangle_nodes, edge_nodes)), (node_count, node_count))
    components = connected_components(graph, directed=False)[1][:triangle_count]
    return torch.from_numpy(components).long().unique(return_inverse=True)[1]


def _pack_charts(uvs_m: Tensor, vertex_charts: Tensor) -> Tensor:
    """Convert (U, 2) `uvs_m` to atlas pixels by shelf packing, tallest chart first, at the largest scale that fits."""
    index = vertex_charts[:, None].expand(-1, 2)
    zeros = torch.zeros(int(vertex_charts.max()) + 1, 2)
    uvs_m = uvs_m - zeros.scatter_reduce(0, index, uvs_m, "amin", include_self=False)[vertex_charts]
    sizes_m = zeros.scatter_reduce(0, index, uvs_m, "amax")
    is_portrait = sizes_m[:, :1] < sizes_m[:, 1:]
    uvs_m = torch.where(is_portrait[vertex_charts], uvs_m.flip(1), uvs_m)
    sizes_m = sizes_m.sort(1, descending=True).values
    order = sizes_m[:, 1].argsort(descending=True, stable=True).tolist()

    px_per_m = ATLAS_SIZE_PX / float(sizes_m.prod(1).sum().sqrt())
    for _ in range(_MAX_PACKING_ATTEMPTS):
        origins_px = np.zeros(sizes_m.shape)
        sizes_px = ((sizes_m * px_per_m).ceil() + 2 * GUTTER_PX).tolist()
        x = y = shelf_bottom = 0
        for chart in order:
            width, height = sizes_px[chart]
            if x + width > ATLAS_SIZE_PX:
                x, y = 0, shelf_bottom
            origins_px[chart] = x, y
            x += width
            shelf_bottom = max(shelf_bottom, y + height)
        max_width = max(sizes_px)[0]
        if max(shelf_bottom, max_width) <= ATLAS_SIZE_PX:
            return uvs_m * px_per_m + torch.from_numpy(origins_px).float()[vertex_charts] + GUTTER_PX
        px_per_m *= _PACKING_SHRINK_FACTOR
    raise ValueError(f"{len(order)} charts do not fit in an atlas of {ATLAS_SIZE_PX}x{ATLAS_SIZE_PX} pixels")

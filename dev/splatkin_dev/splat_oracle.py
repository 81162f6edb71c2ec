"""Render an exported PLY or SPZ as another program would: gsply reads it, and gsplat evaluates its SH colors."""

import gsply
import numpy as np
import torch
from gsplat.cuda._torch_impl import _spherical_harmonics

from splatkin import Camera, rasterize


def render_splat_file(path, camera, antialias=True, ply_axes=False):
    """Render `path` on white. `camera` is in a world with y up.

    A PLY's axes are right, down and forward. An SPZ's are right, up and back, unless `ply_axes` is set.
    """
    data = gsply.plyread(path) if path.suffix == ".ply" else gsply.read_spz(path)
    means, log_scales, quats, opacity_logits, sh_dc = (torch.tensor(np.array(array)) for array in data.unpack()[:5])
    sh_coefficients = sh_dc[:, None]
    if data.shN is not None and data.shN.size:
        sh_coefficients = torch.cat([sh_coefficients, torch.tensor(np.array(data.shN))], 1)
    sh_degree = round(sh_coefficients.shape[1] ** 0.5) - 1

    axis_signs = (1, -1, -1, 1) if ply_axes or path.suffix == ".ply" else (1, 1, 1, 1)
    camera_from_file = camera.camera_from_world * torch.tensor(axis_signs)
    view_directions = means - camera_from_file.inverse()[:3, 3]
    colors = (0.5 + _spherical_harmonics(sh_degree, view_directions, sh_coefficients)).clamp_min(0)
    opacities = opacity_logits.flatten().sigmoid()
    file_camera = Camera(camera.intrinsic, camera_from_file, camera.width, camera.height)
    rendered = rasterize(
        means, quats, log_scales.exp(), opacities, colors, file_camera, background=(1.0, 1, 1), antialias=antialias
    )
    return rendered.color.clamp(max=1)

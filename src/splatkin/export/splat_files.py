"""Write one pose as a standard 3DGS PLY file or an SPZ file."""

import gzip
from pathlib import Path

import torch

from splatkin.avatar.model import PosedSplats
from splatkin.export.bake import PLY_FROM_WORLD, SPZ_FROM_WORLD, bake_splats

_LOGIT_EPSILON = 1e-6
_SPZ_FLAGS_OFFSET = 14  # The position of the flags byte in the header.
_SPZ_ANTIALIASED_FLAG = 1
_SPZ_GZIP_LEVEL = 4


def write_ply(path: Path, posed: PosedSplats, view_dependent: bool) -> None:
    """Write `posed` in the reference 3DGS layout, with SH of degree 3 if `view_dependent`.

    gsply is not used because it omits the render mode comment, and the normals that the reference viewer requires.
    """
    baked = bake_splats(posed, view_dependent, PLY_FROM_WORLD)
    splats = baked.splats
    sh_rest = baked.sh_coefficients.mT.flatten(1)
    columns = [
        (["x", "y", "z"], splats.means),
        (["nx", "ny", "nz"], 0 * splats.means),
        (_make_property_names("f_dc", 3), baked.sh_dc),
        (_make_property_names("f_rest", sh_rest.shape[1]), sh_rest),
        (["opacity"], splats.opacities.logit(_LOGIT_EPSILON)[:, None]),
        (_make_property_names("scale", 3), splats.scales.log()),
        (_make_property_names("rot", 4), splats.quats_wxyz),
    ]
    header_lines = [
        "ply",
        "format binary_little_endian 1.0",
        "comment SplatRenderMode: mip",
        f"element vertex {len(splats.means)}",
        *(f"property float {name}" for names, _ in columns for name in names),
        "end_header",
        "",
    ]
    rows = torch.cat([values for _, values in columns], 1)
    path.write_bytes("\n".join(header_lines).encode() + rows.numpy().astype("<f4").tobytes())


def write_spz(path: Path, posed: PosedSplats, view_dependent: bool, ply_axes: bool = False) -> None:
    """Write `posed` as SPZ version 3, with y up as its specification says, or with `ply_axes` with y down."""
    import gsply

    baked = bake_splats(posed, view_dependent, PLY_FROM_WORLD if ply_axes else SPZ_FROM_WORLD)
    splats = baked.splats
    columns = (
        splats.means,
        splats.scales.log(),
        splats.quats_wxyz,
        splats.opacities.logit(_LOGIT_EPSILON),
        baked.sh_dc,
        baked.sh_coefficients,
    )
    arrays = [column.contiguous().numpy() for column in columns]
    gsply.write_spz(path, gsply.GSData.from_arrays(*arrays, format="ply"), version=3)
    payload = bytearray(gzip.decompress(path.read_bytes()))
    payload[_SPZ_FLAGS_OFFSET] |= _SPZ_ANTIALIASED_FLAG  # gsply has no option for this flag.
    path.write_bytes(gzip.compress(payload, _SPZ_GZIP_LEVEL, mtime=0))


def _make_property_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}_{index}" for index in range(count)]

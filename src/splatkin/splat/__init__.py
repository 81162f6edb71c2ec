"""The differentiable rasterizer."""

from splatkin.splat.draw import draw, rasterize
from splatkin.splat.model import Rendering, SkinWeights, Splats
from splatkin.splat.shading import Shading, shade

__all__ = ["Rendering", "Shading", "SkinWeights", "Splats", "draw", "rasterize", "shade"]

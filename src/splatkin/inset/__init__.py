"""InsetGAN: joint optimization of generated parts (insets) and the generated image (canvas) they are pasted into."""

from splatkin.inset.checkpoints import load_generator
from splatkin.inset.generator import Generator
from splatkin.inset.joint import Composite, Inset, fit_insets
from splatkin.inset.latent_optimizer import Source
from splatkin.inset.losses import Term, Weights, compute_border_error
from splatkin.inset.regions import Box, Region
from splatkin.inset.settings import FaceInsetSettings, InsetGANSettings
from splatkin.inset.stylegan import StyleGAN2

__all__ = [
    "Box",
    "Composite",
    "FaceInsetSettings",
    "Generator",
    "Inset",
    "InsetGANSettings",
    "Region",
    "Source",
    "StyleGAN2",
    "Term",
    "Weights",
    "compute_border_error",
    "fit_insets",
    "load_generator",
]

"""Turn a video of a person into an animatable 3D Gaussian avatar."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so `splatkin --help` does not import PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

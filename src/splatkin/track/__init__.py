"""From observations to body shapes and poses: a regressor that adapts online, then whole-sequence refinement."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

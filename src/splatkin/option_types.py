"""The types of paths and of named choices, for both the option declarations and the modules that implement them.

`splatkin --help` imports this module, so it must not import PyTorch or NumPy. The choices are plain assignments because
`typing.get_args`, which lists their values, does not evaluate a `type` statement.
"""

import os
from typing import Literal

type PathLike = str | os.PathLike[str]

Adaptation = Literal["boa", "dynaboa", "none"]
CameraPreset = Literal["auto", "fixed", "orbit", "follow", "face", "left-hand", "right-hand"]
DeviceName = Literal["auto", "cpu", "cuda"]
Quality = Literal["draft", "standard", "high", "paper"]
Split = Literal["train", "test", "all"]

# InsetGAN
GeneratorKind = Literal["body", "face", "hand", "shoes"]
InsetPart = Literal["face", "hands", "shoes"]
InsetShape = Literal["box", "outline"]
ProjectionKind = Literal["face", "body"]

# LPIPS
Net = Literal["alex", "vgg", "squeeze"]
Regime = Literal["lin", "tune", "scratch"]
Variant = Literal["standard", "unscaled", "uncalibrated"]

"""Compile each Triton kernel as real calls launch it, for the compute capability in argv[1]. Prints a JSON summary."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from splatkin import Camera
from splatkin.splat import SkinWeights, Splats, draw
from splatkin.train.loss import compute_image_loss

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
summaries = []


def compile_without_launch(kernel, *args, grid, warmup, **kwargs):
    """Replace `JITFunction.run`: specialize the arguments and compile as Triton does, which needs no driver."""
    backend = make_backend(TARGET)
    binder = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(backend, kwargs, *binder(*args, **kwargs))
    compiled = triton.compile(ASTSource(kernel, *specialization), target=TARGET, options=vars(options))
    summaries.append(
        {
            "name": f"{kernel.fn.__module__}.{kernel.fn.__name__}",
            "target": next(line for line in compiled.asm["ptx"].splitlines() if line.startswith(".target")),
            "cubin_bytes": len(compiled.asm["cubin"]),
            "shared_bytes": compiled.metadata.shared,
        }
    )


def make_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


JITFunction.run = compile_without_launch
splats = Splats(make_meta(99, 3), make_meta(99, 4), make_meta(99, 3), make_meta(99), make_meta(99, 3))
skin = SkinWeights(make_meta(99, 4, dtype=torch.int32), make_meta(99, 4))
# Together, these two calls cover both sides of every compile-time branch.
for options in (
    {"background": make_meta(30, 50, 3)},
    {"skin": skin, "world_from_rest": make_meta(55, 4, 4), "antialias": True},
):
    image = draw(splats, Camera.from_focal_length(50, 50, 30), **options)
    compute_image_loss(image, make_meta(30, 50, 4, dtype=torch.uint8), make_meta(3)).backward()
print(json.dumps(summaries))

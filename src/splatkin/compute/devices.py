"""Moving tensors between devices, and selecting the kernel backend for a device."""

import copy
import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
# Passed to every Triton launch, because the default is changing and Triton warns if the option is unset.
TRITON_OPTIONS = {"enable_fp_fusion": True}


def get_backend(device: torch.device) -> str:
    """Return "cpu" (Numba kernels) or "gpu" (Triton kernels) for `device`. All kernel dispatch goes through here."""
    return "cpu" if device.type == "cpu" else "gpu"


def to_device[T](value: T, device: torch.device) -> T:
    """Return a copy of `value` with all nested tensors on `device`."""
    return map_tensors(value, lambda tensor: tensor.to(device))


def detach_tensors[T](value: T) -> T:
    """Return a copy of `value` with all nested tensors detached from the autograd graph."""
    return map_tensors(value, Tensor.detach)


def map_tensors[T](value: T, function: Callable[[Tensor], Tensor]) -> T:
    """Return a copy of `value` with `function` applied to each tensor, recursing into dataclasses, lists and tuples."""
    result: Any = value
    if isinstance(value, Tensor):
        result = function(value)
    elif isinstance(value, list | tuple):
        result = type(value)(map_tensors(item, function) for item in value)
    elif dataclasses.is_dataclass(value):
        result = copy.copy(value)
        vars(result).update({name: map_tensors(item, function) for name, item in vars(value).items()})
    return result


@cache
def get_device_constant(tensor: Tensor, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a cached copy of the module-level constant `tensor` on `device`, to avoid a transfer in every step."""
    with torch.inference_mode(False):
        return tensor.to(device, dtype, copy=True)

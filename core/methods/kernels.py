"""Layers in fewer passes over memory, for CUDA. They equal PyTorch's own up to rounding."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import tensors

_OTHER_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LONG = 512  # keys; below that, cuDNN does not earn back the time it takes to plan


@cache
def _elementwise(name: str, arguments: str, expression: str) -> Any:
    """PyTorch builds the kernel with a library that it ships, and computes half precision in float."""
    parameters = ", ".join(f"T {argument}" for argument in arguments.split())
    return torch.cuda.jiterator._create_jit_fn(
        f"template <typename T> T {name}({parameters}) {{ return {expression}; }}"
    )


def gelu_gate(values: Tensor, gates: Tensor) -> Tensor:
    return _elementwise("gelu_gate", "v g", "v * g * (T(1) + erf(g * T(0.70710678118654752))) / T(2)")(values, gates)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool) -> Tensor:
    """For channels-last pictures, which PyTorch's would convert, and then reduce on one core per group."""
    x = x.contiguous(memory_format=torch.channels_last)
    by_channel = torch.stack([stat for image in x.split(1) for stat in torch.batch_norm_stats(image, eps)])
    mean, inverse = by_channel.view(len(x), 2, groups, -1).unbind(1)
    between, centre = torch.var_mean(mean, 2, correction=0, keepdim=True)
    scale = (inverse.pow(-2).mean(2, keepdim=True) + between).rsqrt()
    centre, scale = (stat.expand_as(mean).flatten(1) for stat in (centre, scale))
    out = torch.empty_like(x)
    for i in range(len(x)):
        torch.batch_norm_elemt(x[i : i + 1], weight, bias, centre[i], scale[i], eps, out=out[i : i + 1])
    return F.silu(out, inplace=True) if silu else out


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] * (k.shape[1] >= LONG) + _OTHER_BACKENDS, set_priority=True):
        return tensors.attention(q, k, v, heads)

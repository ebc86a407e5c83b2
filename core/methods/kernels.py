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
def _gelu_gate_kernel() -> Any:
    """PyTorch builds the kernel with a library that it ships, and computes half precision in float."""
    return torch.cuda.jiterator._create_jit_fn(
        "template <typename T> T gelu_gate(T v, T g) "
        "{ return v * g * (T(1) + erf(g * T(0.70710678118654752))) / T(2); }"
    )


def gelu_gate(values: Tensor, gates: Tensor) -> Tensor:
    return _gelu_gate_kernel()(values, gates)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool) -> Tensor:
    """For channels-last pictures, which PyTorch's would convert, and then reduce on one core per group."""
    x = x.contiguous(memory_format=torch.channels_last)
    images, _, height, width = x.shape
    # Summing each column first gives the GPU thousands of short sums, not a few long ones.
    pixels, columns = x.movedim(1, 3), x.new_empty((2, images, width, x.shape[1]), dtype=torch.float32)
    torch.sum(pixels, 1, dtype=torch.float32, out=columns[0])
    torch.linalg.vector_norm(pixels, dim=1, dtype=torch.float32, out=columns[1]).square_()
    moments = columns.unflatten(3, (groups, -1)).mean((2, 4)).div_(height)
    moments[1].addcmul_(moments[0], moments[0], value=-1).clamp_(min=0).add_(eps).rsqrt_()
    centre, scale = moments[..., None].expand(-1, -1, -1, x.shape[1] // groups).flatten(2).contiguous()
    out = torch.empty_like(x)
    for i in range(len(x)):
        torch.batch_norm_elemt(x[i : i + 1], weight, bias, centre[i], scale[i], eps, out=out[i : i + 1])
    return F.silu(out, inplace=True) if silu else out


def attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION] * (k.shape[1] >= LONG) + _OTHER_BACKENDS, set_priority=True):
        return tensors.attention(q, k, v, heads)

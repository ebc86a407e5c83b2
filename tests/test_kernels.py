"""The fast path's layers against float64, on a GPU where there is one."""

import pytest
import torch
import torch.nn.functional as F
from support import error, noise

from instantstyle_plus.core.methods import kernels

CUDA = torch.cuda.is_available()
pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def placed(dtype, *tensors):
    return [tensor.to("cuda" if CUDA else "cpu", dtype) for tensor in tensors]


def assert_only_rounded(found, exact, dtype):
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    assert error(found.double(), exact) < max(torch.finfo(dtype).eps, 1e-4)


def batch_norm_elemt(x, weight, bias, mean, scale, eps, out):
    """PyTorch has it for CUDA alone."""
    out.copy_(((x.movedim(1, 3) - mean) * scale * weight + bias).movedim(3, 1))


@pytest.mark.parametrize("silu", [False, True])
@pytest.mark.parametrize("shape", [(2, 320, 128, 128), (3, 1920, 9, 11), (2, 1280, 1, 1)], ids=str)
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (10, 1), (2000, 2000), (0, 1e-3)])
def test_group_norm(dtype, shape, mean, spread, silu, monkeypatch):
    """Trained networks have activations far from zero, and large enough that half precision overflows squaring them."""
    if not CUDA:
        monkeypatch.setattr(torch, "batch_norm_elemt", batch_norm_elemt)
    x = mean + spread * (noise(*shape) + noise(*shape[:2], 1, 1, seed=2))
    inputs = placed(dtype, x, noise(shape[1], seed=3), noise(shape[1], seed=4))
    exact = F.group_norm(inputs[0].double(), 32, inputs[1].double(), inputs[2].double(), 1e-5)
    found = kernels.group_norm(inputs[0], 32, *inputs[1:], 1e-5, silu)
    assert_only_rounded(found, F.silu(exact) if silu else exact, dtype)
    assert found.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.skipif(not CUDA, reason="needs a CUDA GPU")
def test_gelu_gate(dtype):
    values, gates = placed(dtype, 100 * noise(2, 99, 2560), 5 * noise(2, 99, 2560, seed=2))
    assert_only_rounded(kernels.gelu_gate(values, gates), values.double() * F.gelu(gates.double()), dtype)


@pytest.mark.parametrize("keys", [77, kernels.LONG + 13])
@pytest.mark.parametrize("width", [64, 40, 160], ids=["SDXL", "SD1.5's first level", "SD1.5's last"])
def test_attention(dtype, width, keys):
    inputs = placed(dtype, *(noise(2, n, 8 * width, seed=i) for i, n in enumerate((99, keys, keys))))
    q, k, v = (tensor.double().unflatten(2, (8, width)) for tensor in inputs)
    weights = (torch.einsum("bqhw,bkhw->bhqk", q, k) / width**0.5).softmax(3)
    exact = torch.einsum("bhqk,bkhw->bqhw", weights, v).flatten(2)
    assert_only_rounded(kernels.attention(*inputs, 8), exact, dtype)

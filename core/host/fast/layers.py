"""Faster stand-ins for the layers of the host's networks. The networks' own code still calls them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import GEGLU, SpatialTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ...methods import kernels
from ..edits import Edit, edited_forward
from .weights import Weights


class _StayingChannelsLast(TorchFunctionMode):
    """A transformer ends by making its picture contiguous, which the next convolution would undo."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous and not kwargs and args[0].is_contiguous(memory_format=torch.channels_last):
            return args[0]
        return func(*args, **kwargs or {})


def _transformer(forward: Callable[..., Tensor], x: Tensor, context: Any, options: dict[str, Any]) -> Tensor:
    # A ControlNet's transformers are given no options.
    options = options | {"optimized_attention_override": _attention}
    with _StayingChannelsLast():
        return forward(x, context, options)


def _attention(_: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, **__: Any) -> Tensor:
    return kernels.attention(q, k, v, heads)


def _plain(layer: Any, weight: Tensor, bias: Tensor | None, _: Any, x: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        return F.linear(x, weight, bias)
    if isinstance(layer, nn.Conv2d):
        return F.conv2d(x, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
    if isinstance(layer, nn.LayerNorm):
        return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)
    return F.group_norm(x, layer.num_groups, weight, bias, layer.eps)


def _group_norm(norm: Any, silu: bool, weight: Tensor, bias: Tensor, _: Any, x: Tensor) -> Tensor:
    return kernels.group_norm(x, norm.num_groups, weight, bias, norm.eps, silu=silu)


def _gated(weight: Tensor, bias: Tensor, _: Any, x: Tensor) -> Tensor:
    values, gates = (F.linear(x, w, b) for w, b in zip(weight.chunk(2), bias.chunk(2), strict=True))
    return kernels.gelu_gate(values, gates)


def _recomputed(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    return checkpoint(forward, x, use_reentrant=False, preserve_rng_state=False)


def _fused(network: nn.Module, weights: Weights, differentiable: bool) -> dict[nn.Module, Edit]:
    edits: dict[Any, Edit] = {layer: partial(_plain, layer, *pair) for layer, pair in weights.items()}
    for module in network.modules():
        if isinstance(module, SpatialTransformer):
            edits[module] = _transformer
        elif isinstance(module, GEGLU):  # which makes half of what a backward pass would keep
            edits[module] = _recomputed if differentiable else partial(_gated, *weights[module.proj])
        for layer, following in pairwise([*module.children(), None]):
            if isinstance(layer, nn.GroupNorm) and not differentiable:
                silu = isinstance(module, nn.Sequential) and isinstance(following, nn.SiLU)
                edits[layer] = partial(_group_norm, layer, silu, *weights[layer])
                if silu:
                    edits[following] = lambda _, x: x
    return edits


@contextmanager
def fused(network: nn.Module, weights: Weights, differentiable: bool = False) -> Iterator[None]:
    with ExitStack() as stack:
        for module, edit in _fused(network, weights, differentiable).items():
            stack.enter_context(edited_forward(module, edit))
        yield

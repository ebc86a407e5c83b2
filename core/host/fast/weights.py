"""Keeping a network's weights at fixed addresses, which is where a replay reads them."""

from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ..autograd import ordinary
from ..conditions import Declined
from ..prompts import projections

LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)
SMALL = 2**14  # values; dynamic VRAM moves small layers at every load
Weights = dict[nn.Module, tuple[Tensor, Any]]  # a bias may be None


def _at_home(layer: Any, weight: Tensor) -> bool:
    """False for a weight that was streamed, converted or patched for one call."""
    homes = (layer.weight.data_ptr(), getattr(layer, "_v", (0, 0))[1])  # the second is its place in dynamic VRAM
    return weight.data_ptr() in homes


def _hold(layer: Any, like: Tensor, holds: ExitStack) -> tuple[Tensor, Tensor | None]:
    """The host cannot evict a weight between casting it and being told that it is done with."""
    if not layer.weight_function and not layer.bias_function:
        for _ in range(2):  # the cast that brings a weight in, or merges a LoRA, must be finished first
            weight, bias, handle = comfy.ops.cast_bias_weight(layer, like, offloadable=True)
            transferring = handle is not None and handle[0] is not None
            if not transferring and type(weight) in (Tensor, nn.Parameter) and _at_home(layer, weight):
                holds.callback(comfy.ops.uncast_bias_weight, layer, weight, bias, handle)
                return weight, bias
            comfy.ops.uncast_bias_weight(layer, weight, bias, handle)
    raise Declined("the weights are offloaded, or stored in another precision than they run in")


def _is_copied(layer: Any) -> bool:
    return isinstance(layer, nn.Conv2d) or layer.weight.numel() < SMALL


def layers_of(network: nn.Module) -> list[nn.Module]:
    """Those that a replay reads."""
    layers: list[nn.Module] = []
    for module in network.modules():
        if isinstance(module, LAYERS) and type(module).__module__ == "comfy.ops":
            layers.append(module)
        elif module is not network and module._parameters:  # a union ControlNet's own is used only for constants
            raise Declined("the model has layers of an unknown kind")
    # Before 0.3, dynamic VRAM does not count holds, so any eager use of a layer would end ours.
    if any(hasattr(layer, "_v") for layer in layers) and version("comfy-aimdo").startswith(("0.0.", "0.1.", "0.2.")):
        raise Declined("this ComfyUI's dynamic VRAM cannot hold weights in place")
    unread = set(projections(network))
    return [layer for layer in layers if layer not in unread]


def held(layers: list[nn.Module], like: Tensor, copies: dict[Any, Tensor], holds: ExitStack) -> Weights:
    """Large matrices stay where the host has them. The rest is written to `copies`, kernels channels-last."""
    targets, sources = [], []

    def copy(key: tuple[int, int], tensor: Tensor) -> Tensor:
        if key not in copies or (copies[key].shape, copies[key].dtype) != (tensor.shape, tensor.dtype):
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            copies[key] = torch.empty_like(tensor, memory_format=layout)
        targets.append(copies[key])
        sources.append(tensor)
        return copies[key]

    weights: Any = {}
    for number, layer in enumerate(layers):
        pair = _hold(layer, like, holds)
        copied = _is_copied(layer)
        weights[layer] = tuple(copy((number, i), t) if copied and t is not None else t for i, t in enumerate(pair))
    torch._foreach_copy_(targets, sources)
    with torch.inference_mode(False):
        return {layer: ordinary(pair) for layer, pair in weights.items()}

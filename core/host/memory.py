"""Putting our own networks under the host's memory manager."""

from typing import Any

import comfy.model_management as mm
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn


def managed(network: nn.Module) -> ModelPatcher:
    device = mm.get_torch_device()
    # Never float16, in which these networks' gradients underflow.
    dtype = torch.bfloat16 if device.type != "cpu" and mm.should_use_bf16(device) else torch.float32
    return ModelPatcher(network.to(dtype), device, mm.unet_offload_device())


def on_device(patcher: ModelPatcher) -> Any:
    """The network of a loaded patcher, whole: a partial load leaves plain torch modules behind."""
    if any(weight.device != patcher.load_device for weight in patcher.model.parameters()):
        patcher.model.to(patcher.load_device)
    return patcher.model


def loaded(patcher: ModelPatcher) -> Any:
    """Load a network for use now. Not during sampling, where that could evict the UNet."""
    mm.load_models_gpu([patcher], force_full_load=True)
    return on_device(patcher)

"""Finding the blocks and attention layers of a Stable Diffusion UNet."""

from typing import Any, NamedTuple

import comfy.model_sampling
from comfy.ldm.modules.attention import SpatialTransformer
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.model_patcher import ModelPatcher
from torch import nn

Block = tuple[str, int]
MIDDLE: Block = ("middle", 0)
FAMILIES = {9: "SDXL", 12: "SD1.5"}  # by the number of input blocks


class Layer(NamedTuple):
    """A transformer layer, as the host's patches name it."""

    part: str
    number: int
    depth: int

    @property
    def block(self) -> Block:
        return self.part, self.number


def inputs(*numbers: int) -> list[Block]:
    return [("input", number) for number in numbers]


def outputs(*numbers: int) -> list[Block]:
    return [("output", number) for number in numbers]


def check_model(model: ModelPatcher) -> None:
    network = model.model.diffusion_model
    flow = isinstance(model.get_model_object("model_sampling"), comfy.model_sampling.CONST)
    if flow or not isinstance(network, UNetModel) or len(network.input_blocks) not in FAMILIES:
        raise ValueError(
            f"InstantStyle-Plus needs an SDXL or SD1.5 UNet, but this model is "
            f"{type(model.model).__name__}{' with flow sampling' if flow else ''}. "
            "Load an SDXL or SD1.5 checkpoint."
        )


def kernel_values(network: nn.Module) -> int:
    """The size of all its convolutions' weights."""
    return sum(m.weight.numel() for m in network.modules() if isinstance(m, nn.Conv2d) and hasattr(m, "weight"))


class UNet:
    """The structure of a MODEL, which must be SDXL or SD1.5."""

    def __init__(self, model: ModelPatcher) -> None:
        check_model(model)
        self.network = network = model.model.diffusion_model
        self.family = FAMILIES[len(network.input_blocks)]
        # In IP-Adapter's order: the middle comes last.
        self.blocks: dict[Block, Any] = {
            **{("input", number): block for number, block in enumerate(network.input_blocks)},
            **{("output", number): block for number, block in enumerate(network.output_blocks)},
            MIDDLE: network.middle_block or [],
        }
        self.layers: dict[Layer, Any] = {
            Layer(*name, depth): layer
            for name, block in self.blocks.items()
            for part in block
            if isinstance(part, SpatialTransformer)
            for depth, layer in enumerate(part.transformer_blocks)
        }

    def layers_in(self, blocks: list[Block]) -> list[Layer]:
        return [layer for layer in self.layers if layer.block in blocks]

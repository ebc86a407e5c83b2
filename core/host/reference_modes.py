"""The reference modes of sd-webui-controlnet: attention to a noised picture, and AdaIN to its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..methods.pairing import BatchSize, batch_sizes
from ..methods.shared_attention import attend_with_reference, channel_adain, group_moments
from ..methods.tensors import Attend
from .edits import At, Edits, Site
from .references import Probe, ReferenceRows, by_chunk, encode_for, noised
from .rows import POSITIVE, Rows
from .run import Patch, Run, Span, Stage
from .unet import MIDDLE, Block, Layer, UNet, inputs, outputs

MODES = ("reference_only", "reference_adain", "reference_adain+attn")
ADAIN_INPUTS = {"SDXL": inputs(4, 5, 7, 8), "SD1.5": inputs(4, 5, 7, 8, 10, 11)}
ADAIN_OUTPUTS = {"SDXL": outputs(*range(6)), "SD1.5": outputs(*range(8))}


@dataclass(frozen=True)
class ReferencePatch(Patch):
    picture: Tensor
    vae: Any
    mode: str
    weight: float
    style_fidelity: float
    span: Span

    def batches(self) -> list[BatchSize]:
        return batch_sizes(references=self.picture)

    def start(self, run: Run) -> Stage:
        return _ReferenceStage(self, run)


def attention_layers(unet: UNet, weight: float) -> list[Layer]:
    """The weight admits layers from the widest down."""
    running_order = sorted(unet.layers, key=lambda layer: ("input", "middle", "output").index(layer.part))
    widest_first = sorted(running_order, key=lambda layer: -unet.layers[layer].norm1.normalized_shape[0])
    return [layer for i, layer in enumerate(widest_first) if weight > i / len(widest_first)]


def adain_blocks(unet: UNet, weight: float) -> list[Block]:
    """The weight admits blocks from the middle outward."""
    down, up = ADAIN_INPUTS[unet.family], ADAIN_OUTPUTS[unet.family]
    thresholds = {MIDDLE: 0.0}
    thresholds |= {block: 2 * (1 - i / len(down)) for i, block in enumerate(down)}
    thresholds |= {block: 2 * i / len(up) for i, block in enumerate(up)}
    return [block for block, threshold in thresholds.items() if weight > threshold]


class _ReferenceStage(Stage):
    def __init__(self, patch: ReferencePatch, run: Run) -> None:
        self.run, self.recorded, unet = run, ReferenceRows(run), run.unet
        self.active = run.during(patch.span, "The reference")
        self.clean, self.generator = encode_for(run, patch.vae, patch.picture), run.generator()
        self.fidelity = patch.style_fidelity ** (3 if unet.family == "SDXL" else 1)
        self.probes: dict[Site, Probe] = {}
        self.changes: dict[Site, Callable[..., Tensor]] = {}
        for layer in attention_layers(unet, patch.weight) if patch.mode != "reference_adain" else []:
            self.probes[At.SELF_ATTENTION, layer] = lambda _, q, k, v: (k, v)
            self.changes[At.SELF_ATTENTION, layer] = partial(self._attention, unet.layers[layer].n_heads)
        for block in adain_blocks(unet, patch.weight) if patch.mode != "reference_only" else []:
            # The host calls a block's parts one by one, so the block's output is its last part's.
            site = (At.FORWARD, unet.blocks[block][-1])
            self.probes[site] = lambda output, *_: group_moments(output, output.shape[1])
            self.changes[site] = self._adain

    def before_step(self, x: Tensor) -> None:
        if self.active():
            negative = self.run.uses_negative and self.fidelity < 1
            self.recorded.record(noised(self.clean, self.run.sigma, self.generator), self.probes, negative)

    def edits(self, rows: Rows) -> Edits:
        return {site: partial(change, rows, site) for site, change in self.changes.items()} if self.active() else {}

    def _blend(self, branch: int, referenced: Callable[[], Tensor], plain: Callable[[], Tensor]) -> Tensor:
        """The less the negative rows see of the reference, the more CFG amplifies it."""
        if branch == POSITIVE or self.fidelity == 0:
            return referenced()
        return plain() if self.fidelity == 1 else torch.lerp(referenced(), plain(), self.fidelity)

    def _attention(self, heads: int, rows: Rows, site: Site, attend: Attend, *qkv: Tensor) -> Tensor:
        def chunk(branch: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            ref_k, ref_v = self.recorded.read(site, branch)
            referenced = partial(attend_with_reference, attend, q, k, v, ref_k, ref_v, heads)
            return self._blend(branch, referenced, partial(attend, q, k, v))

        return by_chunk(rows, chunk, qkv)

    def _adain(self, rows: Rows, site: Site, part: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        def chunk(branch: int, own: Tensor) -> Tensor:
            mean, variance = self.recorded.read(site, branch)
            return self._blend(branch, partial(channel_adain, own, (mean, variance)), lambda: own)

        return by_chunk(rows, chunk, [part(*args, **kwargs)])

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
from .references import Probe, ReferenceRows, encode_for, feature_bytes, noised
from .rows import NEGATIVE, POSITIVE, Rows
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
        layers = attention_layers(unet, patch.weight) if patch.mode != "reference_adain" else []
        self.memory = 4 * len(self.clean) * feature_bytes(run, layers)  # keys and values, for two prompts
        for layer in layers:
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

    def _blend(self, rows: Rows, referenced: Tensor, plain: Callable[[], Tensor]) -> Tensor:
        """The less the negative rows see of the reference, the more CFG amplifies it."""
        if NEGATIVE not in rows.branches or self.fidelity == 0:
            return referenced
        chunks = zip(rows.branches, rows.split(referenced), rows.split(plain()), strict=True)
        return torch.cat([a if branch == POSITIVE else torch.lerp(a, b, self.fidelity) for branch, a, b in chunks])

    def _attention(self, heads: int, rows: Rows, site: Site, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ref_k, ref_v = self.recorded.read_for(site, rows)
        referenced = attend_with_reference(attend, q, k, v, ref_k, ref_v, heads)
        return self._blend(rows, referenced, lambda: attend(q, k, v)[:, : q.shape[1]])

    def _adain(self, rows: Rows, site: Site, part: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        own, (mean, variance) = part(*args, **kwargs), self.recorded.read_for(site, rows)
        return self._blend(rows, channel_adain(own, (mean, variance)), lambda: own)

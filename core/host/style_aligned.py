"""StyleAligned (arXiv 2312.02133): every image attends to the batch's first, or to an inverted picture."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import comfy.ops
from torch import Tensor, nn

from ..methods.pairing import BatchSize, batch_sizes
from ..methods.shared_attention import adain, attend_jointly, attend_with_reference, group_moments, shared_group_norm
from ..methods.tensors import Attend, token_moments
from .edits import At, Edits, Site
from .inversion import Inversion
from .references import Features, Probe, ReferenceRows, feature_bytes
from .rows import Rows
from .run import Patch, Run, Stage


@dataclass(frozen=True)
class StyleAlignedPatch(Patch):
    reference: Inversion | None
    fully_shared: bool
    shift: float
    scale: float
    adain: str  # which of "qkv"
    share_group_norm: bool
    unshared_layers: float
    reference_offset: float

    def batches(self) -> list[BatchSize]:
        return batch_sizes(references=self.reference.samples) if self.reference else []

    def start(self, run: Run) -> Stage:
        if self.reference is None and len(run.noise) < 2:
            raise ValueError("StyleAligned has nothing to align one image with. Use a batch, or connect a reference.")
        return _StyleAlignedStage(self, run)


def _attention_probe(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Features:
    return *token_moments(q), k, v


def _norm_probe(norm: nn.GroupNorm, _: Any, x: Tensor) -> Features:
    return group_moments(x, norm.num_groups)


class _StyleAlignedStage(Stage):
    def __init__(self, patch: StyleAlignedPatch, run: Run) -> None:
        self.patch, self.run = patch, run
        self.recorded = ReferenceRows(run, patch.reference.prompt) if patch.reference else None
        if patch.reference:  # keys and values, for two prompts
            self.memory = 4 * len(patch.reference.samples) * feature_bytes(run, run.unet.layers)
        self.probes: dict[Site, Probe] = {}
        self.sharers: dict[Site, Callable[..., Tensor]] = {}
        for i, (layer, module) in enumerate(run.unet.layers.items()):
            # Every layer at which the running count of unshared ones passes a whole number is left out.
            if math.ceil(i * patch.unshared_layers) == math.ceil((i + 1) * patch.unshared_layers):
                self.probes[At.SELF_ATTENTION, layer] = _attention_probe
                self.sharers[At.SELF_ATTENTION, layer] = partial(self._attention, module.n_heads)
        for module in run.unet.network.modules():
            if patch.share_group_norm and isinstance(module, nn.GroupNorm):
                self.probes[At.FORWARD, module] = partial(_norm_probe, module)
                self.sharers[At.FORWARD, module] = partial(_group_norm, module)

    def before_step(self, x: Tensor) -> None:
        if self.recorded and self.patch.reference:
            latent = self.patch.reference.latent_at(self.run.sigma, self.patch.reference_offset)
            self.recorded.record(latent.to(x), self.probes, self.run.uses_negative)

    def edits(self, rows: Rows) -> Edits:
        return {site: partial(self._edit, rows, site) for site in self.sharers}

    def _edit(self, rows: Rows, site: Site, proceed: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        if self.patch.fully_shared and site[0] is At.SELF_ATTENTION:
            q, k, v = tensors
            return attend_jointly(proceed, q, k, v, rows.images)
        if self.recorded:
            reference = self.recorded.read_for(site, rows)
        else:
            reference = tuple(map(rows.firsts, self.probes[site](None, *tensors)))
        return self.sharers[site](rows, proceed, reference, *tensors)

    def _attention(
        self, heads: int, rows: Rows, attend: Attend, reference: Features, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        q_mean, q_std, ref_k, ref_v = reference
        patch = self.patch
        q = adain(q, (q_mean, q_std)) if "q" in patch.adain else q
        k = adain(k, token_moments(ref_k)) if "k" in patch.adain else k
        v = adain(v, token_moments(ref_v)) if "v" in patch.adain else v
        scaled = patch.scale * ref_k
        if not self.recorded:  # the reference sees itself twice, which is the same as once
            scaled[:: rows.images] = ref_k[:: rows.images]
        return attend_with_reference(attend, q, k, v, scaled, ref_v, heads, patch.shift)


def _group_norm(norm: nn.GroupNorm, _rows: Rows, _forward: Any, reference: Features, x: Tensor) -> Tensor:
    weight, bias = comfy.ops.cast_bias_weight(norm, x)
    return shared_group_norm(x, (reference[0], reference[1]), norm.eps) * weight[:, None, None] + bias[:, None, None]

"""Ctrl-X (arXiv 2406.07540): structure from one reference row, appearance from another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import attention_pytorch, optimized_attention
from torch import Tensor

from ..methods.ctrl_x import steps_within, transfer_appearance
from ..methods.pairing import BatchSize, batch_sizes, repeated
from ..methods.renoise import Step
from .edits import At, Edits, Site
from .log import logger
from .recurrence import with_recurrence
from .references import Probe, ReferenceRows, encode_for, feature_bytes, noised
from .rows import POSITIVE, Rows
from .run import Patch, Run, Stage
from .unet import Layer, inputs, outputs

# The paper's layers for SDXL, and those at the same places in SD1.5.
FEATURE_BLOCK = {"SDXL": ("output", 0), "SD1.5": ("output", 3)}
STRUCTURE_BLOCKS = {"SDXL": outputs(0, 1, 2), "SD1.5": outputs(3, 4, 5)}
APPEARANCE_BLOCKS = {
    "SDXL": inputs(4, 5, 7, 8) + outputs(1, 2, 3, 4),
    "SD1.5": inputs(4, 5, 7, 8) + outputs(4, 5, 6, 7),
}


@dataclass(frozen=True)
class Source:
    picture: Tensor | None  # without one, it is generated alongside the output
    prompt: Any
    schedule: float  # the share of the steps that it controls


@dataclass(frozen=True)
class CtrlXPatch(Patch):
    structure: Source
    appearance: Source
    vae: Any
    recurrences: int
    recurrence_start: float
    recurrence_end: float

    def batches(self) -> list[BatchSize]:
        return batch_sizes(structure_pictures=self.structure.picture, appearance_pictures=self.appearance.picture)

    def start(self, run: Run) -> Stage:
        return _CtrlXStage(self, run)


class _Reference:
    """One of the two reference rows over a run."""

    def __init__(self, name: str, run: Run, source: Source, vae: Any, generator: torch.Generator) -> None:
        self.run, self.generator, self.rows = run, generator, ReferenceRows(run, source.prompt)
        steps = len(steps_within(len(run.sigmas) - 1, 0, source.schedule))
        if source.schedule and not steps:
            logger.warning("Ctrl-X's %s has no effect: its schedule is under one step.", name)
        # A second-order sampler's last evaluation of a step is at the next step's sigma, give or take rounding.
        self.last_sigma = run.sigmas[steps] * 1.0001 if steps else math.inf
        self.clean = encode_for(run, vae, source.picture) if steps and source.picture is not None else None
        self.previous: tuple[Tensor, Tensor, float] | None = None  # a generated row's x, eps and sigma
        self.started = False

    def active(self) -> bool:
        return self.run.sigma > self.last_sigma

    def _noised(self, clean: Tensor) -> Tensor:
        noise = self.run.noise[: len(clean)].to(clean)
        if self.started or not noise.any():
            return noised(clean, self.run.sigma, self.generator)
        return clean + self.run.sigma * noise  # the first step shares the output's noise

    def _generated(self, x: Tensor) -> Tensor:
        if self.previous is None:
            return x
        x, eps, sigma = self.previous
        if self.run.sigma >= sigma:
            return x + (self.run.sigma - sigma) * eps
        noise = torch.randn(x.shape[1:], generator=self.generator).to(x)
        return Step.of("euler_ancestral", sigma, self.run.sigma).forward(x, eps, noise)

    def record(self, x: Tensor, probes: dict[Site, Probe]) -> None:
        if self.clean is not None:
            self.rows.record(self._noised(self.clean), probes, negative=False)
        else:
            x = self._generated(x)
            positive, *negative = self.rows.record(x, probes, self.run.uses_negative, finish=True)
            denoised = torch.lerp(negative[0], positive, self.run.guider.cfg) if negative else positive
            self.previous = x, (x - denoised) / self.run.sigma, self.run.sigma
        self.started = True

    def read(self, site: Site) -> Tensor:
        return self.rows.read(site, POSITIVE)[0]


class _CtrlXStage(Stage):
    def __init__(self, patch: CtrlXPatch, run: Run) -> None:
        self.patch, self.run, unet, generator = patch, run, run.unet, run.generator()
        self.structure = _Reference("structure", run, patch.structure, patch.vae, generator)
        self.appearance = _Reference("appearance", run, patch.appearance, patch.vae, generator)
        self.feature_site: Site = (At.FORWARD, unet.blocks[FEATURE_BLOCK[unet.family]][0])
        self.structure_layers = unet.layers_in(STRUCTURE_BLOCKS[unet.family])
        self.appearance_layers = unet.layers_in(APPEARANCE_BLOCKS[unet.family])
        self.generator, self.redoing = generator, False
        self.memory = len(run.noise) * feature_bytes(run, self.structure_layers + self.appearance_layers)

    def wrap_sampler(self, sampler: Any) -> Any:
        patch = self.patch
        steps = steps_within(len(self.run.sigmas) - 1, patch.recurrence_start, patch.recurrence_end)
        if not patch.recurrences or not steps:
            return sampler
        return with_recurrence(sampler, steps, patch.recurrences, self.generator, partial(setattr, self, "redoing"))

    def _controls(self, reference: _Reference) -> bool:
        return reference.active() and not self.redoing

    def before_step(self, x: Tensor) -> None:
        def inputs_of(layers: list[Layer]) -> dict[Site, Probe]:
            return {(At.ATTENTION_INPUTS, layer): lambda _, h, *__: (h,) for layer in layers}

        if self._controls(self.structure):
            features: dict[Site, Probe] = {self.feature_site: lambda output, *_: (output,)}
            self.structure.record(x, inputs_of(self.structure_layers) | features)
        if self._controls(self.appearance):
            self.appearance.record(x, inputs_of(self.appearance_layers))

    def edits(self, rows: Rows) -> Edits:
        structure, appearance = self._controls(self.structure), self._controls(self.appearance)
        if POSITIVE not in rows.branches:
            return {}
        if structure and rows.size != rows.latent_size:
            raise ValueError(
                "Ctrl-X's structure covers the whole picture. Use masked prompts in place of area prompts."
            )
        layers = self.structure_layers * structure + self.appearance_layers * appearance
        edits: dict[Site, Any] = {
            (At.ATTENTION_INPUTS, layer): partial(
                self._attention_inputs,
                rows,
                layer,
                structure and layer in self.structure_layers,
                appearance and layer in self.appearance_layers,
            )
            for layer in layers
        }
        if structure:
            edits[self.feature_site] = lambda block, *args: _in_positive_rows(
                rows, block(*args), lambda own: self.structure.read(self.feature_site)
            )
        return edits

    def _attention_inputs(
        self, rows: Rows, layer: Layer, structure: bool, appearance: bool, _: Any, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        site, attention = (At.ATTENTION_INPUTS, layer), self.run.unet.layers[layer].attn1
        options = self.run.options["transformer_options"]

        def transferred(own: Tensor) -> Tensor:
            kernel = attention_pytorch if own.requires_grad else optimized_attention  # others may lack a backward
            attend = partial(kernel, heads=attention.heads, transformer_options=options)
            layout = self.structure.read(site) if structure else own
            return transfer_appearance(own, layout, self.appearance.read(site), attention.to_q, attention.to_k, attend)

        if appearance:
            q = k = v = _in_positive_rows(rows, v, transferred)
        if structure:
            # Queries and keys are projected from the structure's features; the values stay the output's.
            q = k = _in_positive_rows(rows, q, lambda own: self.structure.read(site))
        return q, k, v


def _in_positive_rows(rows: Rows, tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    chunks = zip(rows.branches, rows.split(tensor), strict=True)
    return torch.cat([repeated(change(own), len(own)) if branch == POSITIVE else own for branch, own in chunks])

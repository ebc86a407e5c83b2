"""Adding stroke noise to the predictions of a few steps."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..methods.pairing import BatchSize, batch_sizes
from ..methods.pictures import resize, resize_mask, working_size
from ..methods.strokes import room_for_strokes, stroke_noise
from .references import encode
from .run import Patch, Run, Span, Stage


@dataclass(frozen=True)
class StrokesPatch(Patch):
    style: Tensor
    vae: Any
    mask: Tensor | None
    strength: float
    spare_outlines: float
    span: Span

    def batches(self) -> list[BatchSize]:
        return batch_sizes(style_pictures=self.style, masks=self.mask)

    def start(self, run: Run) -> Stage:
        return _StrokesStage(self, run)


class _StrokesStage(Stage):
    def __init__(self, patch: StrokesPatch, run: Run) -> None:
        self.spare_outlines, self.active = patch.spare_outlines, run.during(patch.span, "Seed Strokes")
        painting = resize(patch.style, working_size(patch.style.shape[2:], round(math.sqrt(math.prod(run.size)))))
        noise = stroke_noise(encode(run, patch.vae, painting).cpu(), run.noise.shape[2:], run.generator())
        if patch.mask is not None:
            noise = noise * resize_mask(patch.mask, run.noise.shape[2:])
        # Steps from sigma a to b move the latent 1 - b/a of the way to the prediction, however many they are.
        steps = run.steps_in(patch.span)
        arriving = 1 - run.sigmas[steps[-1] + 1] / run.sigmas[steps[0]] if steps else 1
        self.noise = (patch.strength / max(arriving, 0.1) * noise).to(run.device)
        self.seed: Tensor | None = None

    def after_step(self, denoised: Tensor) -> Tensor:
        if not self.active():
            return denoised
        if self.seed is None:  # later predictions already hold the strokes
            self.seed = self.noise * room_for_strokes(denoised, self.spare_outlines)
        return denoised + self.seed

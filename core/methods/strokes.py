"""Seeding strokes: an inverted photo keeps its flat areas flat, so the model is given something to paint over.

The seed has the painting's fine spectrum (stroke size, direction and colour) under random phases,
so none of the painting's shapes come with it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .pictures import blur
from .tensors import rms

STROKE_SCALE = 2.0  # latent pixels; what is coarser is layout


def stroke_noise(painting: Tensor, size: Sequence[int], generator: torch.Generator) -> Tensor:
    """Noise of `size` with the spectrum and energy of the fine band of a painting's latent."""
    band = painting - blur(painting, STROKE_SCALE)
    grid = [max(own, wanted) for own, wanted in zip(band.shape[2:], size, strict=True)]
    # One phase for all channels keeps their relations, which are the strokes' colours.
    phase = torch.sgn(torch.fft.rfft2(torch.randn(grid, generator=generator)))
    noise = torch.fft.irfft2(torch.fft.rfft2(band, s=grid) * phase, s=grid)
    return noise[..., : size[0], : size[1]] * math.sqrt(math.prod(grid) / band.shape[2:].numel())


def room_for_strokes(latent: Tensor, spare_outlines: float) -> Tensor:
    """A weight per position: high where the picture is flat. Its rms is 1 until `spare_outlines` passes 1."""
    detail = blur((latent - blur(latent, 1)).square().mean(1, keepdim=True), 1)
    flatness = (1 + detail / detail.mean((2, 3), keepdim=True).clamp(min=1e-12)) ** -3
    return flatness**spare_outlines / rms(flatness ** min(spare_outlines, 1))

"""Checks of a latent batch, made before any work."""

import math
from collections.abc import Sequence

from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..methods.pairing import BatchSize, paired_count

MAX_IMAGES, MAX_SIDE, MAX_BATCH_PIXELS = 256, 4096, 300_000_000
NOISY_DEVIATION = 3.0  # pictures' latents have a deviation near 1; fully inverted ones near 14


def deviation(model: ModelPatcher, samples: Tensor) -> float:
    return float(model.get_model_object("latent_format").process_in(samples).std())


def check_size(shape: Sequence[int]) -> None:
    images, pixels = shape[0], 64 * math.prod(shape[2:])
    if images > MAX_IMAGES or pixels > MAX_SIDE**2 * 1.1 or images * pixels > MAX_BATCH_PIXELS:
        raise ValueError(
            f"{images} x {pixels / 1e6:.1f} megapixels is over the limit of {MAX_IMAGES} images, {MAX_SIDE} px "
            f"square each and {MAX_BATCH_PIXELS // 10**6} megapixels in all. Use Prepare Image, or split the batch."
        )


def check_enough_latents(images: int, sizes: list[BatchSize]) -> None:
    if paired_count([("latents", images), *sizes]) != images:
        name, count = max(sizes, key=lambda size: size[1])
        raise ValueError(
            f"There are {count} {name} but one latent, so all but the first would be dropped. "
            f"Give a batch of {count} latents."
        )

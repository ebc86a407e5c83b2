"""Which image and which prompt each row of a UNet call belongs to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..methods.pairing import repeated
from ..methods.pictures import resize_mask

POSITIVE, NEGATIVE = 0, 1
LEVELS = 4
Window = tuple[int, int, int, int]  # height, width, top, left, in latent pixels


@dataclass(frozen=True)
class Rows:
    """The host stacks one chunk of `images` rows per prompt, in any order and over any number of calls."""

    branches: tuple[int, ...]  # POSITIVE or NEGATIVE for each chunk
    windows: tuple[Window, ...]  # the part of the latent that each chunk covers
    images: int
    latent_size: tuple[int, int]

    @classmethod
    def of(cls, x: Tensor, options: dict[str, Any], conds: dict[str, Any], size: Sequence[int]) -> "Rows":
        branches, windows = [], []
        chunks = options["cond_or_uncond"]
        # Three-prompt guiders and attention-guidance passes number their chunks differently; ids are certain.
        for index, uuid in zip(chunks, options.get("uuids") or [None] * len(chunks), strict=True):
            found = [(name, c) for name, entries in conds.items() for c in entries if c.get("uuid") == uuid]
            negative = found[0][0] == "negative" if found else index == NEGATIVE
            branches.append(NEGATIVE if negative else POSITIVE)
            areas = [_clipped(c["area"], size) for _, c in found if "area" in c]
            windows.append(next((a for a in areas if a[:2] == x.shape[2:]), (size[0], size[1], 0, 0)))
        return cls(tuple(branches), tuple(windows), len(x) // len(chunks), (size[0], size[1]))

    @property
    def size(self) -> tuple[int, int]:
        return self.windows[0][:2]

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.images)

    def spread(self, by_branch: Any) -> Tensor:
        """A row for each row, from a tensor per branch with one entry per image, or one for all."""
        return torch.cat([repeated(by_branch[branch], self.images) for branch in self.branches])

    def firsts(self, rows: Tensor) -> Tensor:
        """For each row, the first of its chunk."""
        return rows[:: self.images].repeat_interleave(self.images, 0)

    def cut(self, picture: Tensor, scale: int = 1) -> Tensor:
        """Each row's part of a picture that lies over the whole latent at `scale` times its size."""
        parts = [
            picture[..., scale * top : scale * (top + height), scale * left : scale * (left + width)]
            for height, width, top, left in self.windows
        ]
        if len(picture) == 1 and len(set(self.windows)) == 1:
            return parts[0]
        return torch.cat([repeated(part, self.images) for part in parts])

    def mask(self, mask: Tensor, size: Sequence[int]) -> Tensor:
        return resize_mask(self.cut(resize_mask(mask, self.latent_size)), size)

    def token_masks(self, mask: Tensor) -> dict[int, Tensor]:
        """The mask as (rows, tokens, 1) for each of the UNet's levels, by its number of tokens."""
        grids = [[math.ceil(side / 2**level) for side in self.size] for level in range(LEVELS)]
        return {math.prod(grid): self.mask(mask, grid).flatten(2).mT for grid in grids}


def _clipped(area: Sequence[int], size: Sequence[int]) -> Window:
    height, width, top, left = area
    return min(height, size[0] - top), min(width, size[1] - left), top, left

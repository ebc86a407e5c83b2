"""Passes through the VAE that one job repeats from the last: a queue shares a painting, and a retry its photo."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Pass = Callable[[Any, Tensor], Tensor]


def _remembered(work: Pass) -> Pass:
    """Keeps the result for each VAE's last single picture."""
    latest: WeakKeyDictionary[Any, tuple[Tensor, Tensor]] = WeakKeyDictionary()

    @wraps(work)
    def remembering(vae: Any, picture: Tensor) -> Tensor:
        if len(picture) > 1:
            return work(vae, picture)
        if vae not in latest or not torch.equal(latest[vae][0], picture):
            latest[vae] = picture.clone(), work(vae, picture).cpu()
        return latest[vae][1]

    return remembering


@_remembered
def encoded(vae: Any, picture: Tensor) -> Tensor:
    return vae.encode(picture.movedim(1, -1)).float()


@_remembered
def round_trip(vae: Any, picture: Tensor) -> Tensor:
    return vae.decode(vae.encode(picture.movedim(1, -1))).movedim(-1, 1).to(picture)

"""Gradient guidance whose strength does not depend on any network's scale."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .tensors import rms, unit_rms

# A batch of pictures or latents -> one loss per image, for each of several goals.
Losses = Callable[[Tensor], Sequence[Tensor]]


def ascent(losses: Losses, strengths: Sequence[float], x: Tensor) -> Tensor:
    """The sum of each loss's gradient at `x`, scaled to a root mean square of its strength."""
    x = x.detach().requires_grad_()
    total = torch.zeros_like(x)
    for loss, strength in zip(losses(x), strengths, strict=True):
        if strength:
            total += strength * unit_rms(torch.autograd.grad(loss.sum(), x, retain_graph=True)[0])
    return total


def pull_back(push: Tensor, output: Tensor, source: Tensor, again: bool = False) -> Tensor:
    """Carry a push on `output` back to `source` by the chain rule, keeping its size. Only `again` keeps the graph."""
    # At unit size the backward pass does not underflow in half precision.
    (gradient,) = torch.autograd.grad(output, source, unit_rms(push).to(output.dtype), retain_graph=again)
    return unit_rms(gradient.float()) * rms(push)


def cosine_distance(descriptor: Tensor, wanted: Tensor) -> Tensor:
    return 1 - (descriptor * wanted).sum(-1)


def gram(features: Tensor) -> Tensor:
    flat = features.float().flatten(2)
    return flat @ flat.mT / flat.shape[2]


def relative_error(actual: Tensor, wanted: Tensor) -> Tensor:
    """Squared error as a share of the target's energy, so that layers of any scale weigh alike."""
    actual, wanted = actual.float().flatten(1), wanted.float().flatten(1)
    return (actual - wanted).square().mean(1) / wanted.square().mean(1).clamp(min=1e-12)

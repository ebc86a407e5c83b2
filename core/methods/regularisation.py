"""ReNoise's editability terms: nudge a predicted noise toward the statistics of true noise."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .tensors import recording_gradients

ROUNDS = 4
KL_WEIGHT = 0.065
AUTOCORRELATION_WEIGHT = 20.0
AUTOCORRELATION_ROLLS = 5
PATCH = 4


def _patch_moments(eps: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (side - side % PATCH for side in eps.shape[2:])
    patches = rearrange(eps[..., :rows, :columns], "b c (h p) (w q) -> b c h w (p q)", p=PATCH, q=PATCH)
    return torch.var_mean(patches, dim=-1)


def patch_kl(eps: Tensor, reference: Tensor) -> Tensor:
    (variance, mean), (ref_variance, ref_mean) = _patch_moments(eps), _patch_moments(reference)
    ref_variance = ref_variance + 1e-6
    divergence = (ref_variance / (variance + 1e-6)).log() + (variance + (mean - ref_mean) ** 2) / ref_variance
    return (divergence - 1).abs().sum()


def autocorrelation(eps: Tensor, generator: torch.Generator) -> Tensor:
    loss = eps.new_zeros(())
    while True:
        shifts = torch.randint(max(1, eps.shape[2] // 2), (eps.shape[1],), generator=generator).tolist()
        for axis in (1, 2):
            rolled = [channel.roll(shift, axis) for channel, shift in zip(eps.unbind(1), shifts, strict=True)]
            loss = loss + (eps * torch.stack(rolled, 1)).mean((2, 3)).square().sum()
        if eps.shape[2] <= 8 or eps.shape[3] < 2:
            return loss
        eps = F.avg_pool2d(eps, 2)


def _gradient(loss: Callable[[Tensor], Tensor], eps: Tensor) -> Tensor:
    with recording_gradients():
        eps = eps.clone().requires_grad_()
        return torch.autograd.grad(loss(eps), eps)[0]


def regularise(eps: Tensor, reference: Tensor, generator: torch.Generator) -> Tensor:
    for _ in range(ROUNDS):
        eps = eps - KL_WEIGHT * _gradient(partial(patch_kl, reference=reference), eps).clamp(-100, 100)
        for _ in range(AUTOCORRELATION_ROLLS):
            gradient = _gradient(partial(autocorrelation, generator=generator), eps)
            eps = eps - AUTOCORRELATION_WEIGHT / AUTOCORRELATION_ROLLS * gradient
    return eps

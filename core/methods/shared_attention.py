"""Attending to a reference: StyleAligned (arXiv 2312.02133) and the reference-only modes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .tensors import Attend, standardise_tokens

Moments = tuple[Tensor, Tensor]
_SPARE_CHANNELS = 8  # fused attention kernels take head widths in multiples of eight


def adain(x: Tensor, moments: Moments) -> Tensor:
    mean, std = moments
    return standardise_tokens(x) * std + mean


def _widened(x: Tensor, heads: int, channels: int) -> Tensor:
    x = x.unflatten(-1, (heads, -1))
    return F.pad(x, (0, channels)) if channels else x


def attend_with_reference(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, ref_k: Tensor, ref_v: Tensor, heads: int, shift: float = 0
) -> Tensor:
    """Attention over a picture's own tokens and the reference's, whose logits are raised by `shift`."""
    tokens, own = q.shape[1], k.shape[1]
    spare = (k.shape[-1] - ref_k.shape[-1]) // heads  # from the shift of a patch around this one
    k, v = (
        torch.cat([k, _widened(ref_k, heads, spare).flatten(2)], 1),
        torch.cat([v, _widened(ref_v, heads, spare).flatten(2)], 1),
    )
    if not shift:
        return attend(q, k, v)[:, :tokens]  # a patch that perturbs attention may return the values whole
    # A bias would rule out fused kernels. A spare channel in each head adds the same to the logits.
    width = q.shape[-1] // heads
    q, k, v = (_widened(t, heads, _SPARE_CHANNELS) for t in (q, k, v))
    q[..., width] = 1
    k[:, own:, :, width] = shift * math.sqrt(width)
    q = q * math.sqrt(1 + _SPARE_CHANNELS / width)
    out = attend(q.flatten(2), k.flatten(2), v.flatten(2))[:, :tokens]
    return out.unflatten(-1, (heads, -1))[..., :width].flatten(2)


def attend_jointly(attend: Attend, q: Tensor, k: Tensor, v: Tensor, images: int) -> Tensor:
    """Each run of `images` rows attends to all of its tokens."""
    k, v = (t.reshape(len(t) // images, -1, t.shape[-1]).repeat_interleave(images, 0) for t in (k, v))
    return attend(q, k, v)[:, : q.shape[1]]


def group_moments(x: Tensor, groups: int) -> Moments:
    """Mean and biased variance of each group of channels, as (images, groups, 1)."""
    variance, mean = torch.var_mean(x.float().reshape(len(x), groups, -1), dim=2, keepdim=True, correction=0)
    return mean, variance


def shared_group_norm(x: Tensor, reference: Moments, eps: float) -> Tensor:
    """Normalise by the statistics of a picture and the reference taken together."""
    ref_mean, ref_variance = reference
    mean, variance = group_moments(x, ref_mean.shape[1])
    variance = (variance + ref_variance) / 2 + ((mean - ref_mean) / 2).square()
    grouped = x.reshape(len(x), ref_mean.shape[1], -1)
    return ((grouped - (mean + ref_mean) / 2) * (variance + eps).rsqrt()).reshape(x.shape).to(x.dtype)


def channel_adain(x: Tensor, reference: Moments) -> Tensor:
    """AdaIN of feature maps, to moments from `group_moments` with a group per channel."""
    (mean, variance), (ref_mean, ref_variance) = group_moments(x, x.shape[1]), reference
    scale = (ref_variance.clamp(min=1e-6) / variance.clamp(min=1e-6)).sqrt()
    return ((x.flatten(2) - mean) * scale + ref_mean).reshape(x.shape).to(x.dtype)

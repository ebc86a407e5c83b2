"""Ctrl-X (arXiv 2406.07540): spatially aware appearance transfer, and the step schedules."""

from collections.abc import Callable

from torch import Tensor

from .pairing import repeated
from .tensors import Attend, standardise_tokens

Project = Callable[[Tensor], Tensor]


def transfer_appearance(
    features: Tensor, layout: Tensor, appearance: Tensor, to_q: Project, to_k: Project, attend: Attend
) -> Tensor:
    """Give each token the mean and deviation of the appearance tokens that `layout`'s token resembles."""
    q, k = to_q(standardise_tokens(layout)), to_k(standardise_tokens(appearance))
    # Centring changes no result, but keeps the variance from cancelling in half precision.
    centre = appearance.mean(1, keepdim=True)
    values = appearance - centre
    q, k, values = (repeated(t, max(len(q), len(k))) for t in (q, k, values))
    mean = attend(q, k, values)
    # The floor keeps the root's gradient finite, for guidance through the UNet.
    std = (attend(q, k, values.square()) - mean.square()).float().clamp(min=1e-12).sqrt().to(mean.dtype)
    return std * standardise_tokens(features) + mean + centre


def steps_within(steps: int, start: float, end: float) -> range:
    return range(round(start * steps), round(end * steps))

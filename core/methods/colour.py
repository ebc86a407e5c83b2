"""Moving colours and detail from one picture to another."""

import torch
from torch import Tensor

# Added to colour variances, so that a nearly grey photo's noise is not blown up into colour.
VARIANCE_FLOOR = 1e-4


def luma(picture: Tensor) -> Tensor:
    red, green, blue = picture.split(1, 1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _moments(picture: Tensor, region: Tensor | None = None) -> tuple[Tensor, Tensor]:
    pixels = picture.flatten(2)
    share = torch.ones_like(pixels[:1, :1]) if region is None else region.flatten(2) + 1e-6
    share = share / share.sum(2, keepdim=True)
    mean = (pixels * share).sum(2, keepdim=True)
    centred = pixels - mean
    return mean, (centred * share @ centred.mT).double() + VARIANCE_FLOOR * torch.eye(3)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values[:, None] ** exponent @ vectors.mT


def match_colours(picture: Tensor, palette: Tensor, region: Tensor | None = None) -> Tensor:
    """Give `picture`, as judged within `region`, the RGB mean and covariance of `palette`.

    Of the linear maps that do so, this one moves the colours least.
    """
    (mean, own), (wanted_mean, wanted) = _moments(picture, region), _moments(palette)
    root, inverse_root = _power(own, 0.5), _power(own, -0.5)
    transform = (inverse_root @ _power(root @ wanted @ root, 0.5) @ inverse_root).to(picture)
    matched = transform @ (picture.flatten(2) - mean) + wanted_mean
    return matched.unflatten(2, picture.shape[2:]).clamp(0, 1)


def with_detail(picture: Tensor, photo: Tensor, blurred_photo: Tensor, amount: float) -> Tensor:
    """Add the light and shade that `blurred_photo` has lost, at the picture's own contrast."""
    contrast, photo_contrast = (luma(x).std((2, 3), keepdim=True) for x in (picture, photo))
    gain = (contrast / photo_contrast.clamp(min=1e-6)).clamp(max=1)
    return (picture + amount * gain * luma(photo - blurred_photo)).clamp(0, 1)


def with_colours_of(picture: Tensor, photo: Tensor) -> Tensor:
    """The light and shade of `picture`, at the brightness and in the hues of `photo`."""
    tone, photo_tone = luma(picture), luma(photo)
    tone = tone - tone.mean((2, 3), keepdim=True) + photo_tone.mean((2, 3), keepdim=True)
    return (photo - photo_tone + tone).clamp(0, 1)

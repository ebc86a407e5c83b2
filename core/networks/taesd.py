"""TAESD's decoder: sampler-space latents in, pictures in about [0, 1] out."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .files import Tensors, filled, under

WIDTH = 64


def _conv(inputs: int = WIDTH, outputs: int = WIDTH, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class _SoftClamp(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        # Channels-last convolutions are the faster kind on both CPUs and tensor cores.
        return (3 * torch.tanh(x / 3)).contiguous(memory_format=torch.channels_last)


class _Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Sequential(_conv(), nn.ReLU(inplace=True), _conv(), nn.ReLU(inplace=True), _conv())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.conv(x), inplace=True)


class TinyDecoder(nn.Sequential):
    def __init__(self) -> None:
        layers: list[nn.Module] = [_SoftClamp(), _conv(4), nn.ReLU()]
        for _ in range(3):
            layers += [_Residual(), _Residual(), _Residual(), nn.Upsample(scale_factor=2), _conv(bias=False)]
        super().__init__(*layers, _Residual(), _conv(outputs=3))


def build_decoder(tensors: Tensors) -> TinyDecoder:
    if layers := under("decoder.layers.", tensors):  # diffusers numbers them without the clamp
        parts = {key: key.split(".", 1) for key in layers}
        tensors = {f"{int(index) + 1}.{rest}": layers[key] for key, (index, rest) in parts.items()}
    with torch.device("meta"):
        network = TinyDecoder()
    return filled(network, tensors)

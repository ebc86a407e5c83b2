"""Nodes that make any sampler follow a network's gradient."""

from typing import Any

from torch import Tensor

from ..core.host.decoders import check_vae, find_decoder
from ..core.host.goals import CSDGoal, Match, VGGGoal
from ..core.host.guidance import GuidancePatch, with_guidance
from ..core.host.run import Span
from ..core.networks.vgg import LAYERS
from . import inputs
from .base import Node
from .inputs import advanced, image, number

STYLE_LAYER_WEIGHTS = (1.0, 1.0, 1.0, 1.0, 0.0)
CONTENT_LAYER_WEIGHTS = (0.0, 0.0, 1.0, 1.0, 0.0)


def strength(name: str, default: float, toward: str) -> Any:
    return number(name, default, 0, 2, f"The push toward {toward} at each step, as a share of the predicted noise.")


def decoding_vae(optional: bool = True) -> Any:
    return inputs.vae("Decodes for the gradient when models/vae_approx has no TAESD, which is far lighter.", optional)


def _through_unet() -> Any:
    tooltip = "Carry the gradient back through the UNet too, as the paper does. A guided step costs about 3 more rows."
    return advanced(inputs.switch("through_unet", False, tooltip))


def _check_content(content: Tensor | None, content_strength: float) -> None:
    if content_strength and content is None:
        raise ValueError("content_strength is above 0 but no content picture is connected. Connect the photo.")


class CSDGuidance(Node):
    """Steers every sampling step toward a picture's style as the CSD network sees it."""

    title = "CSD Guidance"

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            inputs.model(),
            inputs.CSD.Input("csd", tooltip="From Load CSD."),
            image("style", "The picture whose style to approach."),
            image("content", "The photo, for content_strength.", optional=True),
            decoding_vae(),
            strength("style_strength", 0.1, "the style"),
            strength("content_strength", 0.0, "the photo's content"),
            _through_unet(),
            *inputs.span(),
        ]

    @staticmethod
    def run(
        model: Any,
        csd: Any,
        style: Tensor,
        content: Tensor | None,
        vae: Any,
        style_strength: float,
        content_strength: float,
        through_unet: bool,
        start_percent: float,
        end_percent: float,
    ) -> Any:
        _check_content(content, content_strength)
        if not style_strength and not content_strength:
            return model
        span, decoder = Span(start_percent, end_percent), find_decoder(model, vae)
        goal = CSDGoal(csd, [style, content], [style_strength, content_strength])
        return with_guidance(model, GuidancePatch(goal, decoder, span, through_unet))


class VGGGuidance(Node):
    """Steers every sampling step by VGG-16: toward a picture's Gram matrices, the photo's features,
    and the style picture's latent."""

    title = "VGG Guidance"

    @classmethod
    def inputs(cls) -> list[Any]:
        layers = [
            advanced(number(f"{kind}_{layer}", weight, 0, 10, f"The weight of {layer} in the {kind} loss."))
            for kind, weights in (("style", STYLE_LAYER_WEIGHTS), ("content", CONTENT_LAYER_WEIGHTS))
            for layer, weight in zip(LAYERS, weights, strict=True)
        ]
        return [
            inputs.model(),
            inputs.VGG.Input("vgg", tooltip="From Load VGG."),
            decoding_vae(optional=False),
            image("style", "The picture whose textures to approach."),
            image("content", "The photo, for content_strength.", optional=True),
            strength("style_strength", 0.3, "the style's Gram matrices"),
            strength("content_strength", 0.0, "the photo's features"),
            strength("latent_strength", 0.0, "the style picture's latent, layout and all,"),
            _through_unet(),
            *inputs.span(),
            *layers,
        ]

    @staticmethod
    def run(
        model: Any,
        vgg: Any,
        vae: Any,
        style: Tensor,
        content: Tensor | None,
        style_strength: float,
        content_strength: float,
        latent_strength: float,
        through_unet: bool,
        start_percent: float,
        end_percent: float,
        **weights: float,
    ) -> Any:
        _check_content(content, content_strength)
        check_vae(model, vae)
        matches = [
            Match(picture, amount, [weights[f"{kind}_{layer}"] for layer in LAYERS], as_gram=kind == "style")
            for kind, picture, amount in (("style", style, style_strength), ("content", content, content_strength))
            if picture is not None and amount
        ]
        if not matches and not latent_strength:
            return model
        goal = VGGGoal(vgg, matches, style if latent_strength else None, latent_strength, vae)
        span = Span(start_percent, end_percent)
        return with_guidance(model, GuidancePatch(goal, find_decoder(model, vae), span, through_unet))

"""The guidance step: after CFG, push the prediction down the gradients of every attached goal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy.samplers
import torch
from comfy.ldm.modules.attention import BasicTransformerBlock, attention_pytorch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..methods.guidance import Losses, ascent, pull_back
from ..methods.pairing import BatchSize
from .autograd import differentiating, on_copies, recomputing
from .decoders import Decoder
from .memory import on_device
from .run import Patch, Run, Span, Stage, run_of
from .wrappers import attach

UNET_BYTES_PER_PIXEL = 2000
BLOCK_PATCHES = ("input_block_patch", "input_block_patch_after_skip", "output_block_patch")


@dataclass(frozen=True)
class Term:
    """Losses of the decoded picture or of the latent, with a strength for each."""

    losses: Losses
    strengths: Sequence[float]
    of_latent: bool = False


class Goal:
    """What guidance steers toward."""

    name: str
    network: ModelPatcher
    memory: int  # bytes for one picture's backward pass

    def batches(self) -> list[BatchSize]:
        raise NotImplementedError

    def terms(self, run: Run) -> list[Term]:
        """Called once, before the UNet is loaded."""
        raise NotImplementedError


@dataclass(frozen=True)
class GuidancePatch(Patch):
    goal: Goal
    decoder: Decoder
    span: Span
    through_unet: bool

    def batches(self) -> list[BatchSize]:
        return self.goal.batches()

    def start(self, run: Run) -> Stage:
        return _GuidanceStage(self, run)


class _GuidanceStage(Stage):
    def __init__(self, patch: GuidancePatch, run: Run) -> None:
        self.patch, self.terms = patch, patch.goal.terms(run)
        self.active = run.during(patch.span, f"{patch.goal.name} guidance")
        self.networks = patch.goal.network, patch.decoder.patcher
        pixels = math.prod(run.size)
        through_unet = UNET_BYTES_PER_PIXEL * pixels * patch.through_unet
        self.memory = len(run.noise) * (patch.goal.memory + patch.decoder.memory(pixels) + through_unet)


class _ConstantControl:
    """As in the paper, the gradient does not pass through the ControlNet."""

    def __init__(self, control: Any) -> None:
        self.control = control

    def get_control(self, *args: Any) -> Any:
        with torch.inference_mode():
            return self.control.get_control(*args)


def _differentiable_attention(_: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The host's flash and Sage attention have no backward pass."""
    return attention_pytorch(*args, **kwargs)


def predict_with_graph(run: Run, prompt: list[dict[str, Any]], x: Tensor, sigma: Tensor) -> Tensor:
    constants = {entry["control"]: _ConstantControl(entry["control"]) for entry in prompt if entry.get("control")}
    prompt = [entry | {"control": constants.get(entry.get("control"))} for entry in prompt]
    patches = dict(run.options["transformer_options"].get("patches", {}))
    # The host adds ControlNet residuals to the skip tensors in place, so the next block gets a copy.
    patches["input_block_patch_after_skip"] = [*patches.get("input_block_patch_after_skip", []), lambda h, _: h]
    for name in BLOCK_PATCHES:
        patches[name] = [on_copies(patch) for patch in patches.get(name, [])]
    options = run.options_with(patches=patches, optimized_attention_override=_differentiable_attention)
    with recomputing(run.unet.network, BasicTransformerBlock):
        return comfy.samplers.calc_cond_batch(run.guider.inner_model, [prompt], x, sigma, options)[0]


def _push(terms: list[Term], latent: Tensor, picture: Tensor | None) -> Tensor:
    push = torch.zeros_like(latent)
    for term in terms:
        if term.of_latent:
            push += ascent(term.losses, term.strengths, latent)
    on_picture = [ascent(t.losses, t.strengths, picture) for t in terms if picture is not None and not t.of_latent]
    if picture is not None and on_picture:
        push += pull_back(torch.stack(on_picture).sum(0), picture, latent)
    return push


def _guide(args: dict[str, Any]) -> Tensor:
    run = run_of(args["model_options"]["transformer_options"])
    stages = [stage for stage in run.stages if isinstance(stage, _GuidanceStage) and stage.active()] if run else []
    if run is None or not stages:
        return args["denoised"]
    direct, deep = ([t for s in stages if s.patch.through_unet == kind for t in s.terms] for kind in (False, True))
    decoder = stages[0].patch.decoder
    decoder.prepare()
    for stage in stages:
        on_device(stage.patch.goal.network)
    with differentiating():
        x = args["input"].clone().requires_grad_()
        # The positive prompt's prediction: CFG's is exaggerated, and the negative one has no style.
        latent = predict_with_graph(run, args["cond"], x, args["sigma"]) if deep else args["cond_denoised"].clone()
        latent.requires_grad_()
        picture = decoder(latent) if any(not term.of_latent for term in direct + deep) else None
        push = _push(direct, latent, picture)
        if deep:
            push += pull_back(_push(deep, latent, picture), latent, x)
    # The push is added to the predicted noise.
    return args["denoised"] - run.sigma * push


def with_guidance(model: ModelPatcher, patch: GuidancePatch) -> ModelPatcher:
    model = attach(model, patch)
    if _guide not in model.model_options.get("sampler_post_cfg_function", []):
        model.set_model_sampler_post_cfg_function(_guide)
    return model

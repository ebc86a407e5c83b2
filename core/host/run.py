"""Attaching patches to a MODEL, and the life of one sampling run.

A Patch is immutable and shared between cached models. Whatever changes or takes device memory
lives in the Stage that it starts for a run, and goes with the run.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..methods.pairing import BatchSize, paired_count
from .edits import Edits, Options, bound
from .rows import Rows
from .unet import UNet

KEY = "instantstyle_plus"
EDITOR = "instantstyle_plus_editor"  # a transformer option that replaces the stages' edits for a call
MAX_IMAGES, MAX_SIDE, MAX_BATCH_PIXELS = 256, 4096, 300_000_000
logger = logging.getLogger("InstantStyle-Plus")


class Stage:
    """What a patch does during one run."""

    memory = 0  # device bytes that it needs beyond plain sampling
    networks: Sequence[ModelPatcher] = ()  # to be loaded beside the UNet

    def wrap_sampler(self, sampler: Any) -> Any:
        return sampler

    def before_step(self, x: Tensor) -> None:
        """Called once for each evaluation of the denoiser."""

    def edits(self, rows: Rows) -> Edits:
        """Called for each UNet call of that evaluation."""
        return {}

    def after_step(self, denoised: Tensor) -> Tensor:
        return denoised


class Patch:
    def batches(self) -> list[BatchSize]:
        """The inputs that pair with the latent's batch."""
        return []

    def start(self, run: "Run") -> Stage:
        """Called before the UNet is loaded, so other models may still be run."""
        raise NotImplementedError


@dataclass(frozen=True)
class Span:
    """A part of the noise schedule, from 0 at the noisiest to 1."""

    start: float = 0.0
    end: float = 1.0

    def __post_init__(self) -> None:
        if self.start >= self.end:
            raise ValueError(
                f"start_percent ({self.start}) must be below end_percent ({self.end}), or no step is affected."
            )


def warn_idle(name: str) -> None:
    # No error: a model may be shared by samplers that each run a part of the schedule.
    logger.warning("%s has no effect: no step of this run lies between its start and end.", name)


class StopUNet(Exception):
    """Raised by an edit once the rest of the UNet is of no use."""


class Run:
    def __init__(self, guider: Any, noise: Tensor, sigmas: Tensor, seed: int | None) -> None:
        self.guider = guider
        self.model: ModelPatcher = guider.model_patcher
        self.unet = UNet(self.model)
        self.device: torch.device = self.model.load_device
        self.noise = noise
        self.sigmas: list[float] = sigmas.tolist()
        self.seed = seed or 0
        self.sigma = self.sigmas[0]
        self.options: Options = {}  # the model options of the evaluation under way
        self.stages: list[Stage] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "Run":
        return self  # other packs copy the options that hold it

    def generator(self) -> torch.Generator:
        """A noise source for the stage being started, apart from the sampler's and other stages'."""
        return torch.Generator().manual_seed((self.seed + 0x9E3779B1 * (len(self.stages) + 1)) % 2**63)

    @property
    def size(self) -> tuple[int, int]:
        """The output's height and width in pixels."""
        return 8 * self.noise.shape[2], 8 * self.noise.shape[3]

    def _contains(self, span: Span) -> Callable[[float], bool]:
        to_sigma = self.model.get_model_object("model_sampling").percent_to_sigma
        high, low = to_sigma(span.start), to_sigma(span.end)
        return lambda sigma: low < sigma <= high

    def steps_in(self, span: Span) -> list[int]:
        contains = self._contains(span)
        return [step for step, sigma in enumerate(self.sigmas[:-1]) if contains(sigma)]

    def during(self, span: Span, name: str) -> Callable[[], bool]:
        """A test of whether the current evaluation lies in `span`."""
        if not self.steps_in(span):
            warn_idle(name)
        contains = self._contains(span)
        return lambda: contains(self.sigma)

    @property
    def uses_negative(self) -> bool:
        return not math.isclose(self.guider.cfg, 1) or bool(self.options.get("disable_cfg1_optimization"))

    def rows(self, x: Tensor, options: Options) -> Rows:
        return Rows.of(x, options, self.guider.conds, self.noise.shape[2:])

    def edits(self, rows: Rows) -> list[Edits]:
        return [stage.edits(rows) for stage in self.stages]

    def options_with(self, **transformer_options: Any) -> Options:
        merged = self.options["transformer_options"] | transformer_options
        return self.options | {"transformer_options": merged}


def run_of(options: Options) -> Run | None:
    """The run that a call's transformer options belong to, if its model is one of ours."""
    return options.get(KEY)


def patches_of(model: ModelPatcher) -> tuple[Patch, ...]:
    return model.get_attachment(KEY) or ()


def batches_of(model: ModelPatcher) -> list[BatchSize]:
    return [size for patch in patches_of(model) for size in patch.batches()]


def attach(model: ModelPatcher, *patches: Patch) -> ModelPatcher:
    """A clone of `model` with more patches."""
    UNet(model)
    model = model.clone()
    # When a loaded clone dies the host falls back to its parent. After a failed job a whole chain of
    # clones dies at once, and the host would lose the model for good; the loader's own outlives them.
    while model.parent.parent is not None:
        model.parent = model.parent.parent
    if model.get_attachment(KEY) is None:
        model.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _sample)
        model.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, _load_models)
        model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, KEY, _evaluate)
        model.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, _call_unet)
    model.set_attachments(KEY, (*patches_of(model), *patches))
    paired_count(batches_of(model))
    return model


def check_size(shape: Sequence[int]) -> None:
    images, pixels = shape[0], 64 * math.prod(shape[2:])
    if images > MAX_IMAGES or pixels > MAX_SIDE**2 * 1.1 or images * pixels > MAX_BATCH_PIXELS:
        raise ValueError(
            f"{images} x {pixels / 1e6:.1f} megapixels is over the limit of {MAX_IMAGES} images, {MAX_SIDE} px "
            f"square each and {MAX_BATCH_PIXELS // 10**6} megapixels in all. Use Prepare Image, or split the batch."
        )


def check_enough_latents(images: int, sizes: list[BatchSize]) -> None:
    if paired_count([("latents", images), *sizes]) != images:
        name, count = max(sizes, key=lambda size: size[1])
        raise ValueError(
            f"There are {count} {name} but one latent, so all but the first would be dropped. "
            f"Give a batch of {count} latents."
        )


def _sample(
    executor: Any,
    noise: Tensor,
    latent: Tensor,
    sampler: Any,
    sigmas: Tensor,
    mask: Tensor | None = None,
    callback: Any = None,
    disable_pbar: bool = False,
    seed: int | None = None,
    **kwargs: Any,
) -> Tensor:
    guider = executor.class_obj
    check_size(noise.shape)
    entries = [entry for prompt in guider.conds.values() for entry in prompt if "cross_attn" in entry]
    prompts = [("prompts", len(entry["cross_attn"])) for entry in entries]
    check_enough_latents(len(noise), [*batches_of(guider.model_patcher), *prompts])
    run = Run(guider, noise, sigmas, seed)
    # The guider has cloned its options for this run.
    options = guider.model_options["transformer_options"]
    try:
        for patch in patches_of(run.model):
            run.stages.append(patch.start(run))
            sampler = run.stages[-1].wrap_sampler(sampler)
        options[KEY] = run
        samples = executor(noise, latent, sampler, sigmas, mask, callback, disable_pbar, seed, **kwargs)
    finally:
        # Left to the garbage collector, cycles and tracebacks would hold device memory and the model.
        for finished in (*run.stages, run):
            vars(finished).clear()
        options.pop(KEY, None)
    if not samples.isfinite().all():
        raise ValueError(
            "Sampling produced NaN, which would decode to a black picture. Lower the strengths and CFG; "
            "if it persists, start ComfyUI with --bf16-unet or --fp32-unet."
        )
    return samples


def _load_models(executor: Any, model: ModelPatcher, shape: Sequence[int], conds: Any, **kwargs: Any) -> Any:
    """The host leaves room in proportion to the batch, so ask for more images' worth."""
    images, *image = shape
    if run := run_of(kwargs["model_options"]["transformer_options"]):
        images += math.ceil(sum(s.memory for s in run.stages) / model.model.memory_required([1, *image]))
        networks = [network for stage in run.stages for network in stage.networks]
        for entry in next(iter(conds.values()))[:1]:
            entry["additional_models"] = [*entry.get("additional_models", []), *networks]
    return executor(model, [images, *image], conds, **kwargs)


def _evaluate(executor: Any, x: Tensor, sigma: Tensor, model_options: Options, *args: Any, **kwargs: Any) -> Tensor:
    run = model_options["transformer_options"][KEY]
    run.sigma, run.options = float(sigma[0]), model_options
    for stage in run.stages:
        stage.before_step(x)
    denoised = executor(x, sigma, model_options, *args, **kwargs)
    for stage in run.stages:
        denoised = stage.after_step(denoised)
    return denoised


def _call_unet(
    executor: Any, x: Tensor, t: Tensor, context: Tensor, y: Any, control: Any, options: Options, **kwargs: Any
) -> Tensor:
    run = run_of(options)
    if run is None:
        raise ValueError(
            "This sampler calls the UNet without ComfyUI's guider, so InstantStyle-Plus cannot act. "
            "Use KSampler, SamplerCustom or the Guided KSampler."
        )
    editor = options.get(EDITOR, run.edits)
    try:
        with bound(editor(run.rows(x, options)), options) as edited:
            return executor(x, t, context, y, control, edited, **kwargs)
    except StopUNet:
        return torch.zeros_like(x[:, : run.noise.shape[1]])

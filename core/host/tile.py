"""A tile ControlNet that sees the whole photo, encodes it once, and can be masked."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.cldm.cldm
import comfy.controlnet
from torch import Tensor

from ..methods.pairing import BatchSize, batch_sizes, paired_count
from ..methods.pictures import resize
from .edits import Options, frozen
from .fast import networks
from .limits import check_enough_latents
from .prompts import reusing
from .rows import Rows
from .run import Run, Span, run_of, warn_idle

TILE_TYPE = 6  # of union models


@dataclass(frozen=True)
class Hint:
    photo: Tensor
    mask: Tensor | None
    strength: float
    span: Span
    has_areas: bool = False


def _hint_results(network: Any, hint: Tensor) -> dict[str, Tensor]:
    """What the network's methods make of the hint and its type, which is the same at every step."""
    if network.control_add_embedding is None:
        return {"input_hint_block.forward": network.input_hint_block(hint, None, None)}
    return {
        "union_controlnet_merge": network.union_controlnet_merge(hint[None], [TILE_TYPE], None, None),
        "control_add_embedding.forward": network.control_add_embedding([TILE_TYPE], hint.dtype, hint.device),
    }


class _StandIn:
    """Takes the network's place in our own copy of the host's ControlNet."""

    def __init__(self, network: Any, run: Run | None, constants: dict[str, Tensor]) -> None:
        self.network, self.run, self.constants = network, run, constants

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)

    def __call__(self, **inputs: Any) -> Any:
        if not self.constants:
            self.constants.update(_hint_results(self.network, inputs["hint"]))
        run, network, constants = self.run, self.network, self.constants
        with ExitStack() as stack:
            if run:
                project = partial(run.prompts.projected, network, id(constants), inputs["context"])
                if out := run.fast.attempt(partial(networks.controlnet, run.fast, network, project, constants, inputs)):
                    return out
                stack.enter_context(reusing(project, inputs["context"]))
            stack.enter_context(frozen(network, constants))
            return network(**inputs)


class _Fitted:
    """The host's ControlNet, with the hint cut for one layout of rows."""

    def __init__(self, net: Any, hint: Hint, rows: Rows) -> None:
        scale = net.compression_ratio
        photo = rows.cut(resize(hint.photo, [scale * side for side in rows.latent_size]), scale)
        self.net = net.copy().set_cond_hint(photo, hint.strength, (hint.span.start, hint.span.end))
        self.net.set_extra_arg("control_type", [TILE_TYPE])
        self.mask, self.rows = hint.mask, rows
        self.masks: dict[tuple[int, ...], Tensor] = {}
        self.constants: dict[str, Tensor] = {}

    def _masked(self, residual: Tensor) -> Tensor:
        if self.mask is None:
            return residual
        if (size := residual.shape[2:]) not in self.masks:
            self.masks[size] = self.rows.mask(self.mask, size).to(residual)
        return residual * self.masks[size]

    def residuals(self, run: Run | None, *args: Any) -> dict[str, list[Tensor]] | None:
        network = self.net.control_model
        self.net.control_model = _StandIn(network, run, self.constants)
        try:
            control = self.net.get_control(*args)
        finally:
            self.net.control_model = network
        return control and {part: [self._masked(r) for r in found] for part, found in control.items()}


class TileControl(comfy.controlnet.ControlBase):
    def __init__(self, net: Any, hint: Hint) -> None:
        super().__init__()
        self.net, self.hint = net, hint
        self.cond_hint_original = hint.photo
        self.timestep_percent_range = (hint.span.start, hint.span.end)
        self._fitted: dict[Rows, _Fitted] = {}
        self._sampled: tuple[Any, ...] = ()

    def batches(self) -> list[BatchSize]:
        return batch_sizes(tile_photos=self.hint.photo, tile_masks=self.hint.mask)

    def pre_run(self, model: Any, percent_to_sigma: Callable[[float], float]) -> None:
        super().pre_run(model, percent_to_sigma)
        self._release()  # the host skips cleanup after a failed run
        self._sampled = (weakref.ref(model), percent_to_sigma)  # the host caches us, and may drop the model
        network = getattr(self.net, "control_model", None)  # a Control-LoRA is built from the UNet itself
        ours, theirs = (len(getattr(n, "input_blocks", ())) for n in (network, model.diffusion_model))
        if network is not None and ours != theirs:
            raise ValueError(
                "The tile ControlNet was made for another model family than the checkpoint. "
                "Pair an SDXL ControlNet with SDXL, and an SD1.5 one with SD1.5."
            )

    def _check_span(self, sigmas: Tensor) -> None:
        high, low = self.timestep_range  # the host's ControlNet includes both ends, unlike our own patches
        if not ((low <= sigmas) & (sigmas <= high)).any():
            warn_idle("The tile ControlNet")

    def get_control(self, x: Tensor, t: Tensor, cond: Any, chunks: int, options: Options) -> Any:
        previous = self.previous_controlnet and self.previous_controlnet.get_control(x, t, cond, chunks, options)
        run = run_of(options)
        rows = run.rows(x, options) if run else Rows.of(x, options, {}, x.shape[2:])
        if run is None and (self.hint.has_areas or any(rows.size != other.size for other in self._fitted)):
            raise ValueError(
                "Tile ControlNet cannot tell where an area prompt lies in this sampler. "
                "Use the Guided KSampler, or put the Style Adapter on the model."
            )
        if rows not in self._fitted:
            check_enough_latents(rows.images, self.batches())
            if not self._fitted and "sample_sigmas" in options:
                self._check_span(options["sample_sigmas"][:-1])
            self._fitted[rows] = _Fitted(self.net, self.hint, rows)
            model, percent_to_sigma = self._sampled
            self._fitted[rows].net.pre_run(model(), percent_to_sigma)
        control = self._fitted[rows].residuals(run, x, t, cond, chunks, options)
        return self.control_merge(control, previous, None) if control and previous else control or previous

    def get_models(self) -> list[Any]:
        return [*super().get_models(), *self.net.get_models()]

    def inference_memory_requirements(self, dtype: Any) -> int:
        return super().inference_memory_requirements(dtype) + self.net.inference_memory_requirements(dtype)

    def copy(self) -> "TileControl":
        return TileControl(self.net, self.hint)

    def _release(self) -> None:
        for fitted in self._fitted.values():
            fitted.net.cleanup()
        self._fitted, self._sampled = {}, ()

    def cleanup(self) -> None:
        self._release()
        super().cleanup()


def _check_kind(net: Any) -> None:
    network = getattr(net, "control_model", None)
    if not isinstance(net, comfy.controlnet.ControlLora) and not isinstance(network, comfy.cldm.cldm.ControlNet):
        raise ValueError("This is not an SDXL or SD1.5 ControlNet. Load a tile model such as controlnet-tile-sdxl-1.0.")
    if getattr(network, "num_control_type", TILE_TYPE + 1) <= TILE_TYPE:
        raise ValueError("This union ControlNet has no tile mode. Load its 'promax' version, or a plain tile model.")


def tile_batches(conditioning: Any) -> list[BatchSize]:
    sizes = []
    for _, entry in conditioning:
        control = entry.get("control")
        while control is not None:
            sizes += control.batches() if isinstance(control, TileControl) else []
            control = control.previous_controlnet
    return sizes


def with_tile(conditionings: list[Any], net: Any, hint: Hint) -> list[Any]:
    _check_kind(net)
    paired_count(batch_sizes(photos=hint.photo, masks=hint.mask))
    if hint.strength == 0:
        return conditionings
    hint = replace(hint, has_areas=any("area" in entry for prompts in conditionings for _, entry in prompts))
    # Prompts that share a control object stay in one batch.
    controls: dict[Any, TileControl] = {}

    def controlled(entry: dict[str, Any]) -> dict[str, Any]:
        previous = entry.get("control")
        if previous not in controls:
            controls[previous] = TileControl(net, hint).set_previous_controlnet(previous)
        return entry | {"control": controls[previous], "control_apply_to_uncond": False}

    return [[[text, controlled(entry)] for text, entry in conditioning] for conditioning in conditionings]

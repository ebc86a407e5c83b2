"""The keys and values that a network makes of a prompt, computed once for all the steps that use it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from torch import Tensor, nn

from .conditions import Declined, Once, check_call, check_module, check_sampling
from .edits import Options, edited_forward

MAX_EAGER_TOKENS = 512  # in a call, at 0.3 MB each in SDXL; larger batches gain little


def projections(network: nn.Module) -> list[nn.Module]:
    """The layers that read nothing but the prompt."""
    attentions: list[Any] = [m.attn2 for m in network.modules() if isinstance(m, BasicTransformerBlock)]
    return [layer for attention in attentions if attention for layer in (attention.to_k, attention.to_v)]


@contextmanager
def giving(layers: Sequence[nn.Module], results: Sequence[Tensor], context: Tensor | None = None) -> Iterator[None]:
    """Make the layers give these results for `context`, or without one for any input."""

    def edit(result: Tensor, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return result if context is None or x is context else forward(x)

    with ExitStack() as stack:
        for layer, result in zip(layers, results, strict=True):
            stack.enter_context(edited_forward(layer, partial(edit, result)))
        yield


@dataclass(frozen=True, eq=False)
class Projected:
    context: Tensor
    layers: list[nn.Module]
    results: list[Tensor]


Project = Callable[[], Projected]  # may decline


@contextmanager
def reusing(project: Project, context: Tensor) -> Iterator[None]:
    """For an eager call, which then neither runs the projections nor streams their weights."""
    with ExitStack() as stack:
        if context.shape[:2].numel() <= MAX_EAGER_TOKENS:
            with suppress(Declined):
                known = project()
                stack.enter_context(giving(known.layers, known.results, context))
        yield


class Prompts:
    """One run's. What a step has not used is dropped, so that a schedule of prompts does not pile up."""

    def __init__(self, guider: Any) -> None:
        self.guider, self.once = guider, Once()
        self._this_step: dict[Hashable, Projected] = {}
        self._last_step: dict[Hashable, Projected] = {}

    def next_step(self) -> None:
        self._last_step, self._this_step = self._this_step, {}

    def _checked_projections(self, network: nn.Module) -> list[nn.Module]:
        check_sampling(self.guider)
        for module in network.modules():
            check_module(module)
        return projections(network)

    def projected(self, network: nn.Module, call: Hashable, context: Tensor) -> Projected:
        """`call` tells apart the calls of one step. Declines a network that others may change."""
        layers = self.once(network, partial(self._checked_projections, network))
        # Another node may load the same model with other LoRAs in mid-run.
        key = network, call, self.guider.model_patcher.model.current_weight_patches_uuid
        known = self._this_step.get(key) or self._last_step.pop(key, None)
        if known is None or not torch.equal(known.context, context):
            with torch.inference_mode():
                known = Projected(context.clone(), layers, [layer(context) for layer in layers])
        self._this_step[key] = known
        return known

    def projected_for_unet(self, network: nn.Module, x: Tensor, context: Tensor, options: Options) -> Projected:
        check_call(x, options)
        return self.projected(network, tuple(options.get("uuids", ())), context)

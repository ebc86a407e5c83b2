"""The UNet, its gradient and a ControlNet as programs of the fast path."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...methods.tensors import recording_gradients
from ..autograd import sparing_skips
from ..conditions import Declined, check_attention
from ..edits import Recordable, bound, frozen
from ..prompts import Project, Projected, giving, projections
from .graphs import Program
from .layers import fused
from .path import FastPath
from .weights import Weights


def _program(
    fast: FastPath,
    network: nn.Module,
    call: Hashable,
    prompt: Projected,
    function: Callable[..., Any],
    constants: Callable[[], Any],
    differentiable: bool = False,
) -> Program:
    """`function` on fused layers. `call` names its constants."""
    programs = fast.programs.setdefault(prompt, {})
    if (call, function) not in programs:
        check_attention()
        weights, addresses = fast.weights(network, prompt.context)
        on_fused = partial(_on_fused_layers, function, network, weights, differentiable)
        programs[call, function] = Program((function, addresses), on_fused, (prompt.results, constants()))
    return programs[call, function]


def _on_fused_layers(
    function: Callable[..., Any],
    network: nn.Module,
    weights: Weights,
    differentiable: bool,
    constants: Any,
    *inputs: Any,
) -> Any:
    text, own = constants
    with fused(network, weights, differentiable), giving(projections(network), text):
        return function(network, own, *inputs)


def _unet(network: Any, edits: Any, x: Tensor, t: Tensor, y: Any, control: Any, options: Any = None) -> Tensor:
    rebuilt = [{site: Recordable(*parts) for site, parts in stage.items()} for stage in edits]
    control = control and {part: list(residuals) for part, residuals in control.items()}  # the UNet empties them
    with bound(rebuilt, options or {}) as options:
        return network._forward(x, t, x.new_empty(0), y, control, options).contiguous()


def _unet_gradient(network: Any, edits: Any, push: Tensor, x: Tensor, t: Tensor, y: Any, control: Any) -> Tensor:
    with recording_gradients():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(_unet(network, edits, x, t, y, control, sparing_skips({})), x, push)[0]


class _GradientOnly(torch.autograd.Function):
    """Zeros, with the UNet's gradient. What the host then makes of them is linear, so their value has no bearing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, channels: int, gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return torch.zeros_like(x[:, :channels])

    @staticmethod
    def backward(ctx: Any, *pushes: Tensor) -> Any:
        return ctx.gradient(*pushes).clone(), None, None


def unet(
    fast: FastPath, network: Any, project: Project, edits: list[Any], x: Tensor, t: Tensor, y: Any, control: Any
) -> Tensor:
    if not all(isinstance(edit, Recordable) for stage in edits for edit in stage.values()):
        raise Declined("Ctrl-X, StyleAligned and the reference modes change the UNet at every step")
    prompt = project()

    def constants() -> Any:
        return [{site: (edit.function, edit.constants) for site, edit in stage.items()} for stage in edits if stage]

    # Stages keep their recordable edits for the run, so an id is not used twice.
    call = tuple(id(stage) for stage in edits if stage)
    inputs = x.detach(), t, y, control
    with torch.inference_mode():
        if not x.requires_grad:
            return fast.replay(_program(fast, network, call, prompt, _unet, constants), *inputs)
        program = _program(fast, network, call, prompt, _unet_gradient, constants, differentiable=True)
    return _GradientOnly.apply(x, network.out_channels, lambda push: fast.replay(program, push, *inputs))


def _controlnet(network: Any, constants: Any, inputs: dict[str, Any]) -> Any:
    with frozen(network, constants):
        nothing = inputs["x"].new_empty(0)
        return network(**inputs, hint=nothing, context=nothing)


def controlnet(
    fast: FastPath, network: nn.Module, project: Project, constants: dict[str, Tensor], inputs: dict[str, Any]
) -> dict[str, list[Tensor]]:
    """`constants` are the results of the methods that read the hint, and belong to that prompt alone."""
    varying = {name: value for name, value in inputs.items() if name not in ("hint", "context")}
    return fast.replay(_program(fast, network, None, project(), _controlnet, lambda: constants), varying)

"""Self-recurrence around any stock sampler: after a step, add its noise back and take it again."""

import math
from collections.abc import Callable
from typing import Any

import comfy.samplers
import torch
from torch import Tensor


def with_recurrence(
    sampler: Any, steps: range, times: int, generator: torch.Generator, set_redoing: Callable[[bool], None]
) -> Any:
    if not isinstance(sampler, comfy.samplers.KSAMPLER):
        raise ValueError("This sampler cannot repeat steps. Use a stock sampler, or set Ctrl-X's recurrences to 0.")

    def sample(
        model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, disable: bool
    ) -> Tensor:
        def run(x: Tensor, first: int, last: int) -> Tensor:
            if first == last:
                return x
            # Ancestral samplers restart their noise from the seed, and would add the same noise every time.
            seed = int(torch.randint(2**31, (), generator=generator))
            report = callback and (lambda state: callback(state | {"i": first + state["i"]}))
            return sampler.sampler_function(
                model, x, sigmas[first : last + 1], extra_args=extra_args | {"seed": seed}, callback=report,
                disable=True, **sampler.extra_options,
            )  # fmt: skip

        done = 0
        for step in steps:
            x, done = run(x, done, step + 1), step + 1
            amount = math.sqrt(max(0, float(sigmas[step]) ** 2 - float(sigmas[done]) ** 2))
            set_redoing(True)
            for _ in range(times):
                x = run(x + amount * torch.randn(x.shape, generator=generator).to(x), step, done)
            set_redoing(False)
        return run(x, done, len(sigmas) - 1)

    return comfy.samplers.KSAMPLER(sample, inpaint_options=sampler.inpaint_options)

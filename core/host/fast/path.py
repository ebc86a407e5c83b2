"""One run's use of the fast path."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management as mm
import torch
from torch import Tensor, nn

from ..conditions import Declined, Once, check_device
from ..log import logger
from ..prompts import Projected
from ..unet import kernel_values
from .graphs import Program
from .shelf import shelf_of
from .weights import Weights, held, layers_of

VALUES_PER_LATENT_PIXEL = 16_000  # the peak of one row's activations


def activation_bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    """For latents of this shape under two prompts."""
    return dtype.itemsize * VALUES_PER_LATENT_PIXEL * 2 * shape[0] * math.prod(shape[2:])


@cache
def _log_once(reason: str) -> None:
    logger.info("InstantStyle-Plus runs without its fast path here, because %s.", reason)


class FastPath:
    def __init__(self, guider: Any, shape: Sequence[int], extra_bytes: Callable[[], int]) -> None:
        self.guider, self.shape, self.extra_bytes = guider, shape, extra_bytes
        self.device: torch.device = guider.model_patcher.load_device
        self.usable: bool | None = None  # settled at the first attempt, once the host has loaded the models
        self.once, self.holds = Once(), ExitStack()
        self.programs: WeakKeyDictionary[Projected, dict[Hashable, Program]] = WeakKeyDictionary()

    def _has_room(self) -> bool:
        """Held weights and a graph's memory are out of the host's reach, so everything must fit at once."""
        model = self.guider.model_patcher
        models, dtype = {model, *getattr(self.guider, "loaded_models", ())}, model.model_dtype()
        needed = sum(m.model_size() - m.loaded_size() for m in models) + self.extra_bytes()
        needed += dtype.itemsize * sum(kernel_values(m.model) for m in models)
        needed += activation_bytes(self.shape, dtype)
        others = [m for m in mm.loaded_models() if m is not None and m.load_device == self.device and m not in models]
        evictable = sum(m.loaded_size() for m in others if getattr(m, "is_dynamic", bool)())
        return needed + mm.extra_reserved_memory() <= mm.get_free_memory(self.device) + evictable

    def _check_room(self) -> None:
        if not self._has_room():
            shelf_of(self.device).model.clear()  # earlier jobs' graphs must not decide how this one runs
            if not self._has_room():
                raise Declined("the GPU has no room for all the weights at once")

    def weights(self, network: nn.Module, like: Tensor) -> tuple[Weights, Hashable]:
        """The network's weights, held until the run ends, and a key that stands for their addresses."""

        def hold() -> tuple[Weights, Hashable]:
            copies = shelf_of(self.device).model.copies.setdefault(network, {})
            with ExitStack() as holds:
                weights = held(layers_of(network), like, copies, holds)
                self.holds.enter_context(holds.pop_all())
            return weights, addresses([tensor for pair in weights.values() for tensor in pair if tensor is not None])

        return self.once((network, like.dtype), hold)

    def replay(self, program: Program, *inputs: Any) -> Any:
        mm.throw_exception_if_processing_interrupted()
        with torch.inference_mode():
            return shelf_of(self.device).model.run(program, inputs)

    def attempt(self, work: Callable[[], Any]) -> Any:
        """What `work` gives, or None where the caller must run eagerly."""
        try:
            if self.usable is None:
                self.usable = False
                check_device(self.device)
                self._check_room()
                self.usable = True
            return work() if self.usable else None
        except Declined as declined:
            _log_once(str(declined))
        except RuntimeError as error:  # out of memory, or a kernel that this card or driver lacks
            _log_once("it failed: " + str(error).partition("\n")[0])
            logger.debug("The fast path failed.", exc_info=True)
            self._release()
            shelf_of(self.device).model.clear()
            self.usable = False
        return None

    def _release(self) -> None:
        self.holds.close()
        self.once.clear()
        self.programs.clear()

    def close(self) -> None:
        self._release()
        if self.usable:
            shelf_of(self.device).keep_if_room()


def addresses(tensors: list[Tensor]) -> Hashable:
    return frozenset((index, tensor.data_ptr(), tensor.shape, tensor.dtype) for index, tensor in enumerate(tensors))

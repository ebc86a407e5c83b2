"""The graphs of a device, which outlast a run for as long as the host has no other use for their memory."""

import time
from collections.abc import Hashable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import comfy.model_management as mm
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ..log import logger
from .graphs import Program, Recorder, Recording, layout

MAX_RECORDINGS = 24  # a job takes about 5, and another size takes them again
SPARE_BYTES = 5 * 2**30  # what the VAE needs next


class InstantStyleGraphs(nn.Module):
    """To the host this is a loaded model, which it unloads first when it needs room or is asked to."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.recorder: Recorder | None = None
        self.recordings: dict[Hashable, Recording] = {}
        self.copies: WeakKeyDictionary[nn.Module, dict[Any, Tensor]] = WeakKeyDictionary()

    def run(self, program: Program, inputs: tuple[Any, ...]) -> Any:
        key = program.key, layout(inputs)
        if recording := self.recordings.get(key):
            recording.run(program, inputs)
        else:
            if len(self.recordings) == MAX_RECORDINGS:
                self._drop_recordings()
            start, self.recorder = time.perf_counter(), self.recorder or Recorder(self.device)
            recording = self.recordings[key] = Recording(self.recorder, program, inputs)
            logger.info("InstantStyle-Plus recorded a graph in %.3f s.", time.perf_counter() - start)
        return recording.result()

    def _drop_recordings(self) -> None:
        if self.recorder:
            self.recorder.close()
        self.recorder, self.recordings = None, {}

    def clear(self) -> None:
        self._drop_recordings()
        self.copies.clear()


class Shelf(ModelPatcher):
    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # otherwise it is only being loaded again
            self.model.clear()
        return super().detach(unpatch_all)

    def keep_if_room(self) -> None:
        if self.model.recordings and mm.get_free_memory(self.load_device) > SPARE_BYTES:
            mm.load_models_gpu([self])
        else:
            self.model.clear()


@cache
def shelf_of(device: torch.device) -> Shelf:
    return Shelf(InstantStyleGraphs(device), device, device, size=1)

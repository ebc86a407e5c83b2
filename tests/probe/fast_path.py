"""Lets tests switch the server's fast path, count its work, and run it without a GPU."""

import os
import sys
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial

import comfy.model_management as mm
import torch
import torch.nn.functional as F
from aiohttp import web
from server import PromptServer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

COUNTS = Counter()
FAILURES = []


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it repeats operations on the memory that it first saw, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.operations.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, first in self.operations:
            for old, new in zip(tree_leaves(first), tree_leaves(function(*args, **kwargs)), strict=True):
                if not isinstance(old, torch.Tensor):
                    assert old == new, f"{function} reads a value back"
                elif new.numel() and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class TapeRecorder:
    aside = close = nullcontext

    def __init__(self, device):
        pass

    def record(self, work):
        with Tape() as tape:
            work()
        return tape.replay


def ours(suffix):
    (module,) = (m for name, m in list(sys.modules.items()) if name.endswith(f".core.{suffix}"))
    return module


def counted(owner, method, name):
    original = getattr(owner, method)
    setattr(owner, method, lambda *args: COUNTS.update([name]) or original(*args))


def copy_or_fail(copy, targets, tree):
    """Copying a lone result is the last thing that a recording does."""
    if FAILURES and COUNTS["recorded"] == FAILURES[0] and isinstance(tree, torch.Tensor):
        FAILURES.clear()
        raise torch.OutOfMemoryError("as planned")
    copy(targets, tree)


@PromptServer.instance.routes.post("/fail")
async def fail(request):
    """Makes the recording with this number run out of memory."""
    FAILURES.append(await request.json())
    return web.json_response(None)


@cache
def instrument():
    counted(ours("host.fast.graphs").Recording, "__init__", "recorded")
    counted(ours("host.fast.graphs").Recording, "run", "replayed")
    graphs = ours("host.fast.graphs")
    graphs._copy = partial(copy_or_fail, graphs._copy)
    if mm.get_torch_device().type == "cpu":
        ours("host.fast.shelf").Recorder = TapeRecorder
        ours("host.fast.path").check_device = lambda _: ours("host.conditions").check_switch()
        kernels = ours("methods.kernels")
        kernels.gelu_gate = lambda values, gates: values * F.gelu(gates)
        kernels.group_norm = lambda *args, silu: (F.silu if silu else torch.clone)(F.group_norm(*args))


@PromptServer.instance.routes.post("/fast")
async def switch(request):
    """Turns the fast path on or off, and answers with the counts since the last call."""
    instrument()
    os.environ["INSTANTSTYLE_PLUS_FAST"] = str(int(await request.json()))
    shelf = ours("host.fast.shelf").shelf_of(mm.get_torch_device()).model
    counts = {"recorded": 0, "replayed": 0, **COUNTS, "kept": len(shelf.recordings)}
    COUNTS.clear()
    return web.json_response(counts)

"""Recording a function of tensors as a CUDA graph, and replaying it on other values."""

import ctypes
import gc
import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def layout(tree: Any) -> Hashable:
    """All of a tree of tensors but the tensors' values."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype
    if isinstance(tree, dict):
        return tuple((key, layout(value)) for key, value in tree.items())
    return tuple(map(layout, tree)) if isinstance(tree, list | tuple) else tree


class Program:
    """`function(constants, *inputs)`, where the constants hold for one sampling run.

    Programs with equal keys share a graph, so the key must settle all else that the function depends on.
    """

    def __init__(self, key: Hashable, function: Callable[..., Any], constants: Any) -> None:
        self.key, self.function, self.constants = (key, layout(constants)), function, constants


def _copy(targets: list[Tensor], tree: Any) -> None:
    if targets:
        torch._foreach_copy_(targets, _tensors(tree))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _buffers(tree: Any) -> Any:
    with torch.inference_mode(False):  # so that a program may differentiate
        return tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), tree)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Recorder:
    """Makes CUDA graphs that share their working memory, and so must be replayed one at a time."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.pool = _stream(device), torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []

    @contextmanager
    def aside(self) -> Iterator[None]:
        """The default stream cannot be captured, and libraries must have met the other before it is."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.stream.synchronize()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self.graphs.append(graph)
        with ExitStack() as stack:
            if gc.isenabled():  # freeing a dead model would spoil the capture
                gc.disable()
                stack.callback(gc.enable)
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            stack.callback(graph.capture_end)
            try:
                work()
                return graph.replay
            except Exception as error:
                message = str(error)
            # The traceback held tensors of the capture. Freed after it, they would abort the process.
            gc.collect()
        raise RuntimeError(message)

    def close(self) -> None:
        torch.cuda.synchronize(self.stream.device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # cudaMallocAsync's, about memory freed outside the capture
            for graph in self.graphs:
                graph.reset()
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            # The driver keeps a destroyed graph's memory until it is asked, which PyTorch never does.
            ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuDeviceGraphMemTrim(
                self.stream.device.index
            )


class Recording:
    """Holds no reference to the program, so neither to a model."""

    def __init__(self, recorder: Recorder, program: Program, inputs: tuple[Any, ...]) -> None:
        arguments = _buffers((program.constants, *inputs))
        self.constants, self.inputs = _tensors(arguments[0]), _tensors(arguments[1:])
        self.filled_by = weakref.ref(program)
        with recorder.aside():
            self.outputs = _buffers(program.function(*arguments))
            self.replay = recorder.record(lambda: _copy(_tensors(self.outputs), program.function(*arguments)))

    def run(self, program: Program, inputs: tuple[Any, ...]) -> None:
        if self.filled_by() is not program:
            _copy(self.constants, program.constants)
            self.filled_by = weakref.ref(program)
        _copy(self.inputs, inputs)
        self.replay()

    def result(self) -> Any:
        return tree_map_only(Tensor, Tensor.clone, self.outputs)

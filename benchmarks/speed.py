"""Time, memory and UNet rows of our nodes against stock ones, through the real server."""

import copy
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ..cli.client import Graph
from ..core.methods.pictures import resize
from .contenders import builder
from .gpu import leaving_free, write_random_models
from .pairs import as_png, load_pairs
from .quality import METHODS
from .rig import Job, Rig, rig
from .timing import reasons_for_eager, timed

STAGES = {"inversion": ("inversion",), "adapters": ("style", "global"), "sampling": ("sampler",)}
COLUMNS = (
    "Warm s", "Peak GiB", "Cold s", "Inversion s", "Adapters s", "Sampling s", "Other s",
    "Warm recording s", "Cold recording s", "Rows a photo",
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    scale: float = 1  # of the model's own size
    aspect: float = 1
    batch: int = 1
    queue: int = 1
    free_gib: float | None = None  # the rest of the GPU's memory is taken up
    contenders: Sequence[str] = ("stock", "same_work", "default")


CASES = {
    "main": Case(),
    "small": Case(scale=0.5),
    "large": Case(scale=1.5),
    "wide": Case(aspect=1.75),
    "batch": Case(batch=4),
    "queue": Case(queue=20),
    "flags": Case(contenders=("stock_default_flags", "same_work_eager")),
    "guidance": Case(contenders=("guided", "guided_through_unet", "default_guided")),
    "12gb": Case(free_gib=12, contenders=("guided",)),
    "8gb": Case(free_gib=8, contenders=("stock_default_flags", "same_work", "guided", "default")),
    "methods": Case(contenders=METHODS),
}
GPU_CASES = ("flags", "12gb", "8gb")


def _counting_rows(graph: Graph, model: list[Any]) -> Graph:
    graph = copy.deepcopy(graph)
    for node in graph.values():
        if node["inputs"].get("model") == model:
            node["inputs"]["model"] = ["counter", 0]
    return graph | {"counter": {"class_type": "BenchCountRows", "inputs": {"model": model}}}


def count_rows(host: Rig, build: Callable[[Job], Graph]) -> float:
    """UNet rows for one photo. Counting takes time and stops the fast path, so it has a small run to itself."""
    job = Job(host.workflow("instantstyle_plus"), "isp_cat.jpg", "isp_waves.jpg", host.side // 4)
    return round(timed(host.server, [_counting_rows(build(job), job.model)]).rows, 1)


def measure(host: Rig, case: Case, build: Callable[[Job], Graph], repeats: int) -> dict[str, Any]:
    server, loaded, side = host.server, host.workflow("instantstyle_plus"), round(host.side * case.scale)
    (pair,) = load_pairs("report", 1, side, None, None)
    photo = resize(pair.photo, (round(side / case.aspect**0.5), round(side * case.aspect**0.5)))
    painting, shifts = server.upload(as_png(pair.painting), ".png"), count()

    def another_photo() -> str:
        return server.upload(as_png(photo.roll(next(shifts), 3)), ".png")  # a new one, or the host would cache the job

    def job() -> Job:
        made = Job(loaded, another_photo(), painting, side)
        for index in range(1, case.batch):
            other = made.add("LoadImage", f"photo {index}", image=another_photo())(0)
            made.photo = made.add("ImageBatch", f"batch {index}", image1=made.photo, image2=other)(0)
        return made

    cold = timed(server, [build(job())])
    runs = repeats if case.queue == 1 else 1
    warm = sorted(
        (timed(server, [build(job()) for _ in range(case.queue)]) for _ in range(runs)), key=lambda t: t.seconds
    )
    median = warm[len(warm) // 2]
    stages = {stage: sum(median.nodes[node] for node in nodes) for stage, nodes in STAGES.items()}
    return {
        "seconds": median.seconds,
        "peak_gib": max(timing.peak_gib for timing in warm),
        "cold_seconds": cold.seconds,
        **stages,
        "other": median.seconds - sum(stages.values()),
        "recording": median.recording,
        "cold_recording": cold.recording,
    }


@contextmanager
def _models(given: Path | None) -> Iterator[Path | None]:
    if given or not torch.cuda.is_available():
        yield given
        return
    with tempfile.TemporaryDirectory() as folder:
        write_random_models(Path(folder))
        yield Path(folder)


def _server_for(case: Case, contender: str) -> tuple[float | None, tuple[str, ...], bool]:
    """Free memory, flags and eagerness. The baseline's weights are resident; ours get the default flags."""
    # A CPU needs no flag, so there a case's graphs share a server and run back to back, before its speed can drift.
    resident = contender == "stock" and torch.cuda.is_available()
    return case.free_gib, ("--highvram",) * resident, contender.endswith("_eager")


def _line(case: str, contender: str, figures: dict[str, Any]) -> str:
    return f"| {case} | {contender} | {' | '.join(f'{round(value, 2):g}' for value in figures.values())} |"


def runs_of(cases: list[str]) -> list[tuple[str, str]]:
    possible = [case for case in cases if torch.cuda.is_available() or case not in GPU_CASES]
    return [(case, contender) for case in possible for contender in CASES[case].contenders]


def benchmark(
    given: Path | None,
    overrides: list[str],
    peer: Path | None,
    runs: list[tuple[str, str]],
    repeats: int,
    reserve: float | None,
) -> tuple[dict[str, Any], str]:
    """The main case's figures, and a table of all."""
    gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if gpu else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    weights = "real models" if given else "full-size random weights" if gpu else "the miniature"
    servers: dict[Any, list[tuple[str, str]]] = {}
    for case, contender in runs:
        servers.setdefault(_server_for(CASES[case], contender), []).append((case, contender))
    results, rows, notes = {}, {}, []
    with _models(given) as models:
        for (free, flags, eager), group in servers.items():
            flags = ("--reserve-vram", str(reserve)) if reserve else flags
            with leaving_free(free), rig(models, overrides, flags, [peer.resolve()] if peer else [], eager) as host:
                for case, contender in group:
                    build = builder(host, contender, bool(peer))
                    known = len(reasons_for_eager(host.server))
                    figures = measure(host, CASES[case], build, repeats)
                    notes += [f"{case}, {contender}: {line}" for line in reasons_for_eager(host.server)[known:]]
                    if contender not in rows:
                        rows[contender] = count_rows(host, build)
                    results[case, contender] = figures | {"rows": rows[contender]}
                    print(_line(case, contender, results[case, contender]), file=sys.stderr)  # a full run is long
                    host.server.request("POST", "/free", json={"unload_models": True})
    results = {run: results[run] for run in runs}
    lines = [f"{device}, {weights}", "", f"| Case | Graph | {' | '.join(COLUMNS)} |", "|---" * (2 + len(COLUMNS)) + "|"]
    lines += [*(_line(*names, figures) for names, figures in results.items()), "", *(f"- {note}" for note in notes)]
    main = {contender: figures for (case, contender), figures in results.items() if case == "main"}
    return {"device": device, "weights": weights, **main, "notes": notes}, "\n".join(lines)

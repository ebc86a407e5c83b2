"""Time, memory and UNet rows of our nodes against stock ones, through the real server."""

import copy
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..cli.client import Graph
from ..cli.private_host import host_tree
from ..core.methods.pictures import resize
from ..core.recipes import PRESETS
from .pairs import as_png, load_pairs
from .quality import METHODS, with_pictures
from .rig import Job, Rig, rig
from .timing import timed

# The paper's job with one UNet pass per inversion step, which is all that stock nodes can do.
SAME_WORK = replace(PRESETS["paper"], iterations=0, first_guess="extrapolated", regularise=False)
STAGES = {"inversion": ("inversion",), "adapters": ("style", "global"), "sampling": ("sampler",)}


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


def _stock(job: Job, peer: bool) -> Graph:
    """The host's own samplers and ControlNet. It inverts by running Euler over the flipped sigmas."""
    job.restyle(SAME_WORK)
    model = job.model
    if peer:
        file = job.graph[job.adapter[0]]["inputs"]["adapter_name"]
        theirs = {
            "ipadapter": job.add("IPAdapterModelLoader", "peer", ipadapter_file=file)(0),
            "clip_vision": job.vision,
        }
        theirs |= {"combine_embeds": "concat", "start_at": 0, "end_at": 1, "embeds_scaling": "V only"}
    for name, image in (("style", job.painting), ("global", ["prepare", 0])):
        shared = {"model": model, "image": image, "weight": job.graph[name]["inputs"]["weight"]}
        if peer:
            kind = "style transfer" if name == "style" else "linear"
            model = job.add("IPAdapterAdvanced", name, **shared, **theirs, weight_type=kind)(0)
        else:
            model = job.add("BenchPlainAdapter", name, **shared, adapter=job.adapter, style_only=name == "style")(0)
    sigmas = job.add(
        "BasicScheduler", "sigmas", model=job.model, scheduler="ddim_uniform", steps=SAME_WORK.steps, denoise=1
    )(0)
    euler = {
        "sampler": job.add("KSamplerSelect", "euler", sampler_name="euler")(0),
        "add_noise": False,
        "noise_seed": 0,
    }
    inverted = job.add(
        "SamplerCustom", "inversion", model=job.model, cfg=1, positive=["positive", 0], negative=["positive", 0],
        sigmas=job.add("FlipSigmas", "flipped", sigmas=sigmas)(0), latent_image=["encode", 0], **euler,
    )(0)  # fmt: skip
    prompts = job.stock_tile(SAME_WORK.tile_strength)
    job.add(
        "SamplerCustom",
        "sampler",
        model=model,
        cfg=SAME_WORK.cfg,
        sigmas=sigmas,
        latent_image=inverted,
        **prompts,
        **euler,
    )
    return job.shown(["decode", 0])


def _guided(job: Job, through_unet: bool) -> Graph:
    graph = job.shown(job.restyle(SAME_WORK, guided=True))
    graph["guidance"]["inputs"]["through_unet"] = through_unet
    return graph


def builder(host: Rig, contender: str, peer: bool) -> Callable[[Job], Graph]:
    if contender in METHODS:
        return partial(with_pictures, graph=host.workflow(contender))
    builders: dict[str, Callable[[Job], Graph]] = {
        "stock": partial(_stock, peer=peer),
        "default_guided": lambda job: job.shown(job.restyle(PRESETS["default"], guided=True)),
        "same_work": lambda job: job.shown(job.restyle(SAME_WORK)),
        "default": lambda job: job.shown(job.restyle(PRESETS["default"])),
        "guided": partial(_guided, through_unet=False),
        "guided_through_unet": partial(_guided, through_unet=True),
    }
    return builders[contender.removesuffix("_default_flags").removesuffix("_eager")]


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
    }


def write_random_models(folder: Path) -> None:
    subprocess.run([sys.executable, "-P", "-m", f"{__package__}.full_size", host_tree(), folder], check=True)


@contextmanager
def _models(given: Path | None) -> Iterator[Path | None]:
    if given or not torch.cuda.is_available():
        yield given
        return
    with tempfile.TemporaryDirectory() as folder:
        write_random_models(Path(folder))
        yield Path(folder)


@contextmanager
def _leaving_free(gib: float | None) -> Iterator[None]:
    """Another process takes up the rest of the GPU. Unlike ComfyUI's --reserve-vram, that is a hard limit."""
    if gib is None:
        yield
        return
    script = f"""
import torch
ballast = torch.empty(max(0, torch.cuda.mem_get_info()[0] - {round(gib * 2**30)}), dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout and holder.stdout.readline(), "The GPU's memory could not be taken up."
            yield
        finally:
            holder.kill()


def _server_for(case: Case, contender: str) -> tuple[float | None, tuple[str, ...], bool]:
    """Free memory, flags and eagerness. The baseline's weights are resident; ours get the default flags."""
    return case.free_gib, ("--highvram",) * (contender == "stock"), contender.endswith("_eager")


def _line(case: str, contender: str, figures: dict[str, Any]) -> str:
    return f"| {case} | {contender} | {' | '.join(f'{round(value, 2):g}' for value in figures.values())} |"


def benchmark(
    given: Path | None, overrides: list[str], peer: Path | None, cases: list[str], repeats: int, reserve: float | None
) -> tuple[dict[str, Any], str]:
    """The main case's figures, and a table of all."""
    gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if gpu else f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    weights = "real models" if given else "full-size random weights" if gpu else "the miniature"
    runs = [(case, name) for case in cases for name in CASES[case].contenders if gpu or case not in GPU_CASES]
    servers: dict[Any, list[tuple[str, str]]] = {}
    for case, contender in runs:
        servers.setdefault(_server_for(CASES[case], contender), []).append((case, contender))
    results, rows = {}, {}
    with _models(given) as models:
        for (free, flags, eager), group in servers.items():
            flags = ("--reserve-vram", str(reserve)) if reserve else flags
            switch = mock.patch.dict(os.environ, {"INSTANTSTYLE_PLUS_EAGER": "1"} if eager else {})
            with _leaving_free(free), switch, rig(models, overrides, flags, [peer.resolve()] if peer else []) as host:
                for case, contender in group:
                    build = builder(host, contender, bool(peer))
                    figures = measure(host, CASES[case], build, repeats)
                    if contender not in rows:
                        rows[contender] = count_rows(host, build)
                    results[case, contender] = figures | {"rows": rows[contender]}
                    print(_line(case, contender, results[case, contender]), file=sys.stderr)  # a full run is long
                    host.server.request("POST", "/free", json={"unload_models": True})
    results = {run: results[run] for run in runs}
    columns = ("Warm s", "Peak GiB", "Cold s", "Inversion s", "Adapters s", "Sampling s", "Other s", "Rows a photo")
    lines = [f"{device}, {weights}", "", f"| Case | Graph | {' | '.join(columns)} |", "|---" * (2 + len(columns)) + "|"]
    lines += [_line(*names, figures) for names, figures in results.items()]
    main = {contender: figures for (case, contender), figures in results.items() if case == "main"}
    return {"device": device, "weights": weights, **main}, "\n".join(lines)

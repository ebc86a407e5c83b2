"""The fast path against eager runs in the real server: as CUDA graphs on a GPU, and elsewhere on a tape.

With a GPU, `test -m full_size` repeats it on SDXL's shapes, in half precision and through the stock loaders.
"""

import threading
import time

import pytest
import torch
from graphs import both, image, latent_of, node, saved_latent, text
from safetensors.torch import save_file
from support import error, inputs_of, noise

from instantstyle_plus.benchmarks import speed
from instantstyle_plus.benchmarks.gpu import write_random_models
from instantstyle_plus.benchmarks.rig import METERS, Rig, rig
from instantstyle_plus.cli import ROOT, workflows
from instantstyle_plus.cli.client import JobError, Server
from instantstyle_plus.cli.private_host import MINIATURE, miniature_folders, private_host

CUDA = torch.cuda.is_available()
TF32 = 5e-3  # over a job; some GPU kernels round float32 weights, and others do not
PROBE = ROOT / "tests/probe"
SAMPLER, STYLE, TILE = "ISPGuidedKSampler", "ISPStyleAdapter", "ISPTileControlNet"


def change(kind, **values):
    return lambda graph: inputs_of(graph, kind).update(values)


def on_model(kind, *links, **values):
    """Put a node before the sampler. `links` are the inputs that it shares with the sampler."""

    def edit(graph):
        sampler = inputs_of(graph, SAMPLER)
        graph["added"] = {"class_type": kind, "inputs": {name: sampler[name] for name in ("model", *links)} | values}
        sampler["model"] = ["added", 0]

    return edit


def other_picture(kind, name, file):
    def edit(graph):
        graph["picture"] = {"class_type": "LoadImage", "inputs": {"image": file}}
        inputs_of(graph, kind)[name] = ["picture", 0]

    return edit


def masked(value):
    def edit(graph):
        graph["solid"] = {"class_type": "SolidMask", "inputs": {"value": value, "width": 64, "height": 64}}
        edges = {"left": 60, "top": 0, "right": 0, "bottom": 30}
        graph["mask"] = {"class_type": "FeatherMask", "inputs": {"mask": ["solid", 0], **edges}}
        inputs_of(graph, STYLE)["mask"] = inputs_of(graph, TILE)["mask"] = ["mask", 0]

    return edit


def other_prompt(graph):
    graph[inputs_of(graph, TILE)["negative"][0]]["inputs"]["text"] = "a red barn"


def area_prompt(graph):
    sampler = inputs_of(graph, SAMPLER)
    area = {"conditioning": sampler["positive"], "width": 0.5, "height": 1, "x": 0.5, "y": 0, "strength": 1}
    graph["area"] = {"class_type": "ConditioningSetAreaPercentage", "inputs": area}
    sampler["positive"] = ["area", 0]


def two_styles(graph):
    style = inputs_of(graph, STYLE)
    graph["both"] = {
        "class_type": "ImageBatch",
        "inputs": {"image1": style["style"], "image2": inputs_of(graph, TILE)["image"]},
    }
    style["style"] = ["both", 0]


def second_tile(graph):
    sampler = inputs_of(graph, SAMPLER)
    inputs = inputs_of(graph, TILE) | {"positive": sampler["positive"], "negative": sampler["negative"]}
    graph["second"] = {"class_type": TILE, "inputs": inputs | {"image": sampler["style"]}}
    sampler |= {"positive": ["second", 0], "negative": ["second", 1]}


def lora(strength):
    return on_model("LoraLoaderModelOnly", lora_name="lora.safetensors", strength_model=strength)


def guided(**values):
    return on_model("ISPCSDGuidance", "csd", "style", style_strength=0.5, **values)


def guided_to_another(graph):
    guided()(graph)
    other_picture("ISPCSDGuidance", "style", "isp_mosaic.jpg")(graph)


def reference(graph):
    sampler = inputs_of(graph, SAMPLER)
    on_model("ISPReference", "vae", reference=sampler["style"], style_fidelity=1)(graph)


def nudged(edit):
    def both_edits(graph):
        if edit:
            edit(graph)
        inversion = inputs_of(graph, "ISPReNoiseInversion")
        graph["nudged"] = {"class_type": "ProbeNudge", "inputs": {"latent": inversion["latent"]}}
        inversion["latent"] = ["nudged", 0]

    return both_edits


# Each follows the one before on the same server, so whatever a graph wrongly keeps would show.
CHANGES = {
    "painting": other_picture(STYLE, "style", "isp_mosaic.jpg"),
    "hint": other_picture(TILE, "image", "isp_mosaic.jpg"),
    "prompt": other_prompt,
    "tile range": change(TILE, end_percent=0.4),
    "adapter range": change(STYLE, end_percent=0.4),
    "mask": masked(1.0),
    "another mask": masked(0.5),
    "lora": lora(1.0),
    "another lora": lora(-1.0),
    "cfg 1": change(SAMPLER, cfg=1),
    "area prompt": area_prompt,
    "two styles": two_styles,
    "second tile": second_tile,
    "guidance": guided(),
    "guidance to another": guided_to_another,
    "through the unet": guided(through_unet=True),
    "pag": on_model("PerturbedAttentionGuidance", scale=3),
    "reference": reference,
}
JOBS = {"plain": None} | CHANGES
SAME_GRAPHS = ("painting", "hint", "prompt", "another mask", "guidance to another")


class Trial:
    def __init__(self, host):
        self.host, self.server = host, host.server
        width, deep = (64, 64) if host.miniature else (320, 1280)
        block = "diffusion_model.output_blocks.1.1.transformer_blocks.0"
        layers = {f"{block}.attn2.to_v": (deep, 96 if host.miniature else 2048), f"{block}.ff.net.2": (deep, 4 * deep)}
        tensors = {"diffusion_model.out.0.diff": 0.1 * noise(width)}
        for layer, (outputs, inputs) in layers.items():
            tensors[f"{layer}.lora_up.weight"] = noise(outputs, 4)
            tensors[f"{layer}.lora_down.weight"] = noise(4, inputs, seed=2) / inputs**0.5
        (self.server.base / "models/loras").mkdir(parents=True, exist_ok=True)
        save_file(tensors, self.server.base / "models/loras/lora.safetensors")

    def switch(self, on):
        return self.server.request("POST", "/fast", json=on).json()

    def graph(self, edit=None):
        graph = self.host.workflow("instantstyle_plus")
        for assignment in (f"size={self.host.side // 2}", "steps=4", "iterations=0", "regularise=false", "guidance=0"):
            workflows.set_widget(graph, assignment)
        saving = {"samples": inputs_of(graph, "VAEDecode")["samples"], "filename_prefix": "latent"}
        graph = {key: entry for key, entry in graph.items() if entry["class_type"] != "SaveImage"}
        if edit:
            edit(graph)
        return graph | {"save": {"class_type": "SaveLatent", "inputs": saving}}

    def latent(self, edit=None):
        return saved_latent(self.server, self.server.wait(self.server.queue(self.graph(edit)))["outputs"]["save"])

    def start_afresh(self):
        self.server.request("POST", "/free", json={"free_memory": True, "unload_models": True})
        time.sleep(1)  # the server does it between jobs


@pytest.fixture(scope="module", params=["miniature", pytest.param("full size", marks=pytest.mark.full_size)])
def trial(request, tmp_path_factory):
    if request.param == "miniature":
        with private_host(miniature_folders(), [ROOT, MINIATURE, METERS, PROBE], ["--cpu"] * (not CUDA)) as server:
            yield Trial(Rig(server, miniature=True))
    elif not CUDA:
        pytest.skip("needs a CUDA GPU")
    else:
        write_random_models(folder := tmp_path_factory.mktemp("models"))
        with rig(folder, packs=[PROBE]) as host:
            yield Trial(host)


@pytest.fixture(scope="module")
def eager(trial):
    trial.switch(False)
    latents = {name: trial.latent(edit) for name, edit in JOBS.items()}
    assert trial.switch(True)["recorded"] == 0
    return latents


def effect_of(name, eager):
    return error(eager["plain"].expand_as(eager[name]), eager[name])


@pytest.fixture(scope="module")
def allowed(trial, eager):
    """Twice an eager job's distance from itself. No one figure would do: inversion and guidance magnify rounding."""
    trial.switch(False)
    distances = {name: error(trial.latent(nudged(edit)), eager[name]) for name, edit in JOBS.items()}
    trial.switch(True)
    if CUDA:
        return {name: max(2 * distance, TF32) for name, distance in distances.items()}
    # A CPU rounds float32 by far less than the nudge.
    return {name: min(2 * distance, 0.02 * effect_of(name, eager) or 1e-4) for name, distance in distances.items()}


@pytest.fixture(scope="module")
def first(trial, allowed):
    trial.start_afresh()
    return trial.latent()


@pytest.fixture(autouse=True)
def left_switched_on(trial):
    yield
    trial.switch(True)


def test_a_job_is_recorded_once_and_replayed(trial, eager, allowed, first):
    assert trial.switch(True) == {"recorded": 3, "replayed": 9, "kept": 3}, trial.server.log()
    print(f"plain: {error(first, eager['plain']):.1e} from eager, of {allowed['plain']:.1e} allowed")
    assert error(first, eager["plain"]) < allowed["plain"]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_has_the_effect_that_it_has_eagerly(trial, eager, allowed, first, name):
    trial.switch(True)
    found, counts = trial.latent(CHANGES[name]), trial.switch(True)
    apart, effect = error(found, eager[name]), effect_of(name, eager)
    print(f"{name}: {apart:.1e} from eager, of {allowed[name]:.1e} allowed, for an effect of {effect:.1e}; {counts}")
    assert apart < allowed[name]
    assert allowed[name] < effect or allowed[name] == TF32, "a replay that missed this change would pass"
    assert counts["replayed"] > 0
    assert counts["recorded"] == 0 or name not in SAME_GRAPHS
    assert "because it failed" not in trial.server.log()


def test_sd15_with_a_union_controlnet_at_an_odd_size(trial, first):
    def sampled(hint, run):
        prompts = node.ISPTileControlNet(
            positive=text("a"), negative=text("b"), control_net=node.ProbeUnion(), image=image(hint)
        )
        start = node.EmptyLatentImage(width=72, height=88, batch_size=1)
        # Guidance is not connected, so its strength only makes the host run the job again.
        sampler = node.ISPGuidedKSampler(model=node.ProbeSD15(), **both(prompts), latent=start, steps=2, guidance=run)
        return latent_of(trial.server, sampler)

    trial.switch(False)
    cat, waves = sampled("cat", 0), sampled("waves", 0)
    trial.switch(True)
    assert max(error(sampled("cat", 1), cat), error(sampled("waves", 1), waves)) < 0.1 * error(cat, waves)
    assert trial.switch(True)["replayed"] == 6


@pytest.mark.parametrize("contender", ["same_work", "default_guided"])
def test_the_benchmarks_next_photo_records_nothing(trial, first, contender):
    trial.start_afresh()
    figures = speed.measure(trial.host, speed.Case(scale=0.25), speed.builder(trial.host, contender, peer=False), 1)
    assert figures["recording"] == 0 < figures["cold_recording"], trial.server.log()


def test_guidance_repeats_exactly(trial, first):
    def with_seed(seed):  # which only makes the host run it again
        return lambda graph: (guided()(graph), change(SAMPLER, seed=seed)(graph))

    assert torch.equal(trial.latent(with_seed(1)), trial.latent(with_seed(2)))


def test_what_cannot_be_replayed_is_logged_once(trial, first):
    for scale in (1, 2):
        trial.latent(on_model("PerturbedAttentionGuidance", scale=scale))
    assert trial.server.log().count("because another node patches the UNet") == 1


def test_a_cancelled_job_and_unloading_leave_nothing_behind(trial, first):
    job = trial.server.queue(trial.graph(change("ISPReNoiseInversion", steps=1000)))
    threading.Timer(1, Server(trial.server.url).cancel, [[job]]).start()
    with pytest.raises(JobError, match="cancelled"):
        trial.server.wait(job)
    trial.latent(change(SAMPLER, cfg=3))
    assert torch.equal(trial.latent(change(SAMPLER, seed=1)), first)  # the seed only makes the host run it again
    trial.start_afresh()
    assert trial.switch(True)["kept"] == 0
    assert torch.equal(trial.latent(), first)


@pytest.mark.parametrize("recording", [1, 3, 6], ids=["inversion", "sampling", "backward pass"])
def test_a_recording_that_runs_out_of_memory_gives_way_to_eager(trial, eager, allowed, first, recording):
    trial.start_afresh()
    trial.switch(True)
    trial.server.request("POST", "/fail", json=recording)
    name = "through the unet"
    assert error(trial.latent(CHANGES[name]), eager[name]) < allowed[name]
    assert trial.switch(True)["kept"] == (5 if recording == 1 else 0)
    assert "because it failed: as planned" in trial.server.log()

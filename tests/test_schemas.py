"""Tests generated from the schemas: every input acts, bad values are refused, and released inputs stay put."""

import json
from pathlib import Path

import pytest
import torch
from comfy_api.latest import io
from support import isp, noise, picture, prompt, sample, schedule

from instantstyle_plus.nodes import NODES

RELEASED = Path(__file__).with_name("released_schemas.json")
# Their inputs are files and links, which the tests of model files and of the server change.
COVERED_ELSEWHERE = ("LoadAdapter", "LoadCSD", "LoadVGG", "Restyle", "Compare")
NETWORKS = {"MODEL", "CLIP", "VAE", "CONTROL_NET", "ISP_ADAPTER", "ISP_CSD", "ISP_VGG"}
CHANGEABLE = [
    pytest.param(node, spec, id=f"{node.__name__}.{spec.id}")
    for node in NODES
    for spec in node.inputs()
    if node.__name__ not in COVERED_ELSEWHERE and spec.io_type not in NETWORKS
]


def socket_value(spec, other, mini):
    image, seed = picture("waves" if other else "mosaic", 64, 128), other + 2 * (spec.id == "negative")
    text = [
        [noise(1, 77, 96, seed=seed), {"pooled_output": noise(1, 128 if "subtract" in spec.id else 64, seed=other)}]
    ]
    return {
        "IMAGE": lambda: image.flip(1) if spec.id in ("photo", "content", "subtract_image", "palette") else image,
        "MASK": lambda: noise(1, 8, 8, seed=other).sigmoid(),
        "CONDITIONING": lambda: text,
        "LATENT": lambda: mini.inverted(image, steps=10) if spec.id == "reference" else mini.latent(image),
    }[spec.io_type]()


def where_it_applies(node, name, mini, vgg):
    networks = {"model": mini.model, "clip": mini.clip, "vae": mini.vae, "control_net": mini.tile}
    networks |= {"adapter": mini.adapter, "csd": mini.csd, "vgg": vgg}
    inputs = {
        spec.id: networks.get(spec.id) or socket_value(spec, 0, mini)
        for spec in node.inputs()
        if not isinstance(spec, io.WidgetInput)
    }
    inputs |= {
        "ReNoiseInversion": {"steps": 4, "iterations": 1, "sampler_name": "euler_ancestral"},
        "GuidedKSampler": {"steps": 2},
        "CSDGuidance": {"content_strength": 0.1},
        "VGGGuidance": {"content_strength": 0.1},
        "PrepareImage": {"size": 128},
    }.get(node.__name__, {})
    return inputs | {"keep_colours": {"palette": None}, "fully_shared": {"reference": None}}.get(name, {})


def another_value(spec, current, mini):
    if not isinstance(spec, io.WidgetInput):
        return socket_value(spec, 1, mini)
    if isinstance(spec, io.Combo.Input):
        return next(option for option in reversed(spec.options) if option not in (current, "uni_pc_bh2"))
    if spec.id.endswith(("_percent", "_start", "_end")):
        return 0.52 if "end" in spec.id and current > 0.52 else 0.25
    if isinstance(spec, io.Float.Input):
        return current / 2 or 0.5
    if isinstance(spec, io.Int.Input):
        return current + (spec.step or 1)
    return not current if isinstance(spec, io.Boolean.Input) else "a boat"


def outcome(node, inputs, mini):
    out = getattr(isp, node.__name__)(**inputs)
    kind, sigmas = node.outputs()[0].io_type, schedule(mini.model, 10)[[0, 2, 4, 5, 7, -1]]
    if node.__name__ == "SeedStrokes":
        sigmas = schedule(mini.model, 20)[[0, 6, 8, 10, 12, -1]]
    if kind == "MODEL":
        return sample(out, sigmas=sigmas, batch=1 + (node.__name__ == "StyleAligned"))
    if node.__name__ == "TileControlNet":
        return sample(mini.model, *out, sigmas=sigmas)
    out = out[0] if isinstance(out, tuple) else out
    if node.__name__ == "ReNoiseInversion":
        out = isp.GuidedKSampler(model=mini.model, positive=prompt(""), negative=prompt(""), latent=out)
    return {"LATENT": lambda: out["samples"], "CONDITIONING": lambda: out[0][0], "IMAGE": lambda: out}[kind]()


@pytest.fixture(scope="module")
def unchanged():
    return {}


@pytest.mark.parametrize(("node", "spec"), CHANGEABLE)
def test_every_input_has_an_effect(mini, vgg, unchanged, node, spec):
    inputs = where_it_applies(node, spec.id, mini, vgg)
    key = node, spec.id if spec.id in ("keep_colours", "fully_shared") else None
    if key not in unchanged:
        unchanged[key] = outcome(node, inputs, mini)
    changed = inputs | {spec.id: another_value(spec, inputs.get(spec.id, getattr(spec, "default", None)), mini)}
    before, after = unchanged[key], outcome(node, changed, mini)
    assert before.shape != after.shape or not torch.allclose(before, after, atol=1e-4)


def test_zero_strength_equals_the_node_left_out(mini, vgg):
    model, image, prompts = mini.model, picture("cat"), (prompt("a"), prompt("b"))
    assert mini.styled(weight=0) is model
    assert isp.GlobalAdapter(model=model, adapter=mini.adapter, content=image, weight=0) is model
    assert isp.SeedStrokes(model=model, vae=mini.vae, style=image, strength=0) is model
    assert isp.CSDGuidance(model=model, csd=mini.csd, style=image, style_strength=0) is model
    assert isp.VGGGuidance(model=model, vgg=vgg, vae=mini.vae, style=image, style_strength=0) is model
    assert isp.Reference(model=model, vae=mini.vae, reference=image, weight=0) is model
    assert isp.CtrlX(model=model, vae=mini.vae, structure=image, structure_schedule=0, appearance_schedule=0) is model
    assert all(ours is given for ours, given in zip(mini.tiled(image, *prompts, strength=0), prompts, strict=True))


def test_a_node_that_cannot_act_says_so(mini):
    model, image, blank = mini.model, picture("cat"), prompt("")
    sampler = {"model": model, "positive": blank, "negative": blank, "latent": mini.latent(image)}
    for message, use in {
        "mask is empty": lambda: mini.styled(mask=torch.zeros(1, 64, 64)),
        "must be below end_percent": lambda: mini.styled(start_percent=0.6, end_percent=0.4),
        "adapter's own CLIP": lambda: mini.styled(subtract_text=prompt("a cat")),
        "no content picture": lambda: isp.CSDGuidance(model=model, csd=mini.csd, style=image, content_strength=0.1),
        "both csd and style": lambda: isp.GuidedKSampler(**sampler, csd=mini.csd),
        "nothing to follow": lambda: isp.CtrlX(model=model, vae=mini.vae),
        "nothing to align": lambda: sample(isp.StyleAligned(model=model)),
        "not inverted": lambda: isp.StyleAligned(model=model, reference=mini.latent(image)),
        "no prompt": lambda: isp.PromptBatch(clip=mini.clip, prompts=" \n"),
        "checkpoint's own VAE": lambda: isp.GuidedKSampler(
            **sampler | {"latent": {"samples": torch.ones(1, 16, 8, 8)}}
        ),
        "undo the palette": lambda: isp.FinishImage(image=image, photo=image, palette=image, keep_colours=True),
    }.items():
        with pytest.raises(ValueError, match=message):
            use()


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_bad_values_are_refused_by_name(node):
    huge = torch.zeros(1, 1, 1, 3).expand(1, 30000, 30000, 3)
    bad_values = {
        "FLOAT": [float("nan"), float("inf")],
        "INT": [-1],
        "COMBO": ["no such choice"],
        "IMAGE": [torch.zeros(0, 8, 8, 3), torch.full((1, 8, 8, 3), torch.nan), huge],
        "MASK": [torch.zeros(0, 8, 8), torch.full((1, 8, 8), torch.nan)],
        "CONDITIONING": [[]],
    }
    for spec in node.inputs():
        assert spec.tooltip
        checked_later = spec.extra_dict.get("rawLink") or (spec.io_type == "COMBO" and not spec.optional)
        for value in [] if checked_later else bad_values.get(spec.io_type, []):
            with pytest.raises(ValueError, match=f"^{spec.id} "):
                node.execute(**{spec.id: value})


@pytest.mark.parametrize("shape", [(0, 4, 8, 8), (257, 4, 8, 8), (1, 4, 1024, 1024), (64, 4, 512, 512)])
def test_empty_and_outsize_latents_are_refused_before_any_work(mini, shape):
    latent, blank = {"samples": torch.zeros(1).expand(shape)}, prompt("")
    for node, more in ((isp.ReNoiseInversion, {}), (isp.GuidedKSampler, {"negative": blank})):
        with pytest.raises(ValueError, match=r"latent has shape|limit"):
            node(model=mini.model, positive=blank, latent=latent, **more)


def described(node):
    inputs = [[spec.id, spec.io_type, getattr(spec, "default", None)] for spec in node.inputs()]
    return {"inputs": inputs, "outputs": [output.io_type for output in node.outputs()]}


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.__name__)
def test_released_inputs_keep_their_names_order_and_defaults(node):
    """Saved graphs hold values by position. Add inputs last and optional, then add them to the fixture."""
    released = json.loads(RELEASED.read_bytes())
    assert set(released) == {f"ISP{known.__name__}" for known in NODES}
    assert described(node) == released[f"ISP{node.__name__}"]

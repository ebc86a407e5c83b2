"""A prompt's keys and values are computed once in an eager run, unless something might change them."""

import gc
from collections import Counter

import comfy.hooks
import comfy.samplers
import pytest
import torch
from comfy.model_management import load_models_gpu
from support import error, noise, picture, prompt, sample, schedule, split_rows

from instantstyle_plus.core.host import prompts
from instantstyle_plus.core.host.wrappers import attach
from instantstyle_plus.miniature import loaders

WEIGHT = "diffusion_model.output_blocks.1.1.transformer_blocks.0.attn2.to_v.weight"


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the products with each weight. A hook on the layer would itself stop the reuse."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear:
            self.counts[args[1].data_ptr()] += 1
        return func(*args, **kwargs or {})

    def of(self, network):
        return {self.counts[layer.weight.data_ptr()] for layer in prompts.projections(network)}


@pytest.mark.parametrize("calls", [1, 2])
def test_they_are_computed_once_and_the_picture_is_the_same(mini, monkeypatch, calls):
    model, tiled = mini.styled(), mini.tiled(picture("cat"))
    networks = model.model.diffusion_model, mini.tile.control_model
    if calls == 2:
        split_rows(model, monkeypatch)
    with Reads() as once:
        found = sample(model, *tiled)
    monkeypatch.setattr(prompts, "MAX_EAGER_TOKENS", 0)
    with Reads() as each_step:
        assert torch.equal(found, sample(model, *tiled))
    assert [(once.of(network), each_step.of(network)) for network in networks] == [({calls}, {4 * calls})] * 2


def test_a_schedule_of_prompts_is_followed_and_not_piled_up(mini):
    scheduled = [
        [text, extra | {"start_percent": i / 8, "end_percent": (i + 1) / 8}]
        for i in range(8)
        for text, extra in prompt(f"prompt {i}")
    ]
    model, alive, sigmas = attach(mini.model), [], schedule(mini.model, 8)

    def count(args):
        alive.append(sum(type(found) is prompts.Projected for found in gc.get_objects()))
        return args["denoised"]

    model.set_model_sampler_post_cfg_function(count)
    gc.collect()
    assert torch.equal(sample(model, scheduled, sigmas=sigmas), sample(mini.model, scheduled, sigmas=sigmas))
    assert max(alive) == 2


def changing_the_prompt(model):
    def other_prompt(args):
        (entry,) = args["cond"]
        text = entry["model_conds"]["c_crossattn"]
        changed = entry["model_conds"] | {"c_crossattn": type(text)(text.cond * args["sigma"])}
        conds = [[entry | {"model_conds": changed}]]
        return comfy.samplers.calc_cond_batch(
            args["model"], conds, args["input"], args["sigma"], args["model_options"]
        )[0]

    model.set_model_sampler_post_cfg_function(other_prompt)


def scaling_values_in_place(model):
    model.set_model_attn2_replace(lambda q, k, v, _: v.mul_(2).mean(1, keepdim=True).expand_as(q), "output", 1, 0)


def replacing_a_projection(model):
    path, calls = WEIGHT.removesuffix(".weight"), []
    layer = model.get_model_object(path)
    model.add_object_patch(f"{path}.forward", lambda x: type(layer).forward(layer, x) * len(calls.append(1) or calls))


def loading_a_lora(model):
    other = model.clone()
    other.add_patches({WEIGHT: (noise(*model.get_model_object(WEIGHT).shape),)})
    model.set_model_sampler_post_cfg_function(lambda args: load_models_gpu([other]) or args["denoised"])


def hooking_a_weight(model):
    hook, group = comfy.hooks.WeightHook(), comfy.hooks.HookGroup()
    hook.need_weight_init, hook.weights = False, {WEIGHT: ("diff", (noise(*model.get_model_object(WEIGHT).shape),))}
    hook.hook_keyframe.add(comfy.hooks.HookKeyframe(strength=0, start_percent=0))
    hook.hook_keyframe.add(comfy.hooks.HookKeyframe(strength=1, start_percent=0.4))
    group.add(hook)
    return comfy.hooks.set_hooks_for_conditioning(prompt("positive"), group)


@pytest.mark.parametrize(
    "meddle", [changing_the_prompt, scaling_values_in_place, replacing_a_projection, loading_a_lora, hooking_a_weight]
)
def test_what_changes_them_between_steps_acts_as_on_a_plain_model(mini, meddle):
    own = loaders.load_model()  # an object patch leaves traces
    results = [sample(model, meddle(model), cfg=1) for model in (own.clone(), attach(own))]
    assert torch.equal(*results)
    assert error(results[0], sample(mini.model, cfg=1)) > 1e-4

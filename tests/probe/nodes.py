"""What the tests' graphs need and the miniature's loaders do not give."""

import torch
from comfy.ldm.modules.attention import optimized_attention

from instantstyle_plus.miniature import loaders

NODE_CLASS_MAPPINGS = {}


def probe(gives, **inputs):
    def register(function):
        members = {"RETURN_TYPES": (gives,), "FUNCTION": "run", "CATEGORY": "tests"}
        members["INPUT_TYPES"] = staticmethod(lambda: {"required": {name: (kind,) for name, kind in inputs.items()}})
        members["run"] = staticmethod(lambda **values: (function(**values),))
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members)

    return register


@probe("MODEL", stored="STRING", computed="STRING")
def ProbePrecision(stored, computed):
    return loaders.load_model(getattr(torch, stored), None if computed == stored else getattr(torch, computed))


@probe("MODEL")
def ProbeNarrowModel():
    """FreeU acts on blocks four times the stated base width."""
    model = loaders.load_model()
    model.model.model_config.unet_config = model.model.model_config.unet_config | {"model_channels": 16}
    return model


@probe("CONDITIONING", seed="INT")
def ProbeAdapterText(seed):
    """A prompt as the text half of the adapter's own CLIP would encode it."""
    pooled = torch.randn(1, 128, generator=torch.Generator().manual_seed(seed))
    return [[torch.zeros(1, 77, 96), {"pooled_output": pooled}]]


@probe("MODEL", model="MODEL")
def ProbeSlotOwner(model):
    """As IPAdapter_plus does, it adds itself to whatever holds a slot, which must be of its own class."""

    class Slot:
        def __init__(self):
            self.gains = []

        def __call__(self, q, k, v, extra):
            return optimized_attention(q, k, v, extra["n_heads"]) + sum(self.gains) * q

    model = model.clone()
    slots = model.model_options["transformer_options"].setdefault("patches_replace", {}).setdefault("attn2", {})
    for depth in range(2):
        slots.setdefault(("output", 1, depth), Slot()).gains.append(0.3)
    return model

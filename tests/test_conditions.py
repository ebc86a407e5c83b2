"""Reasons for the fast path to stand aside that no server in these tests can give."""

import pytest
import torch

from instantstyle_plus.core.host.conditions import GRADIENT_ONLY, Declined, check_call
from instantstyle_plus.core.host.fast import weights


def test_dynamic_vram_must_count_its_holds(mini, monkeypatch):
    network = mini.model.model.diffusion_model
    monkeypatch.setattr(network.out[2], "_v", (None, 0, 0), raising=False)
    for release in ("0.3.0", "0.4.13", "0.10.0"):
        monkeypatch.setattr(weights, "version", lambda _, release=release: release)
        assert network.out[2] in weights.layers_of(network)
    monkeypatch.setattr(weights, "version", lambda _: "0.2.14")
    with pytest.raises(Declined, match="cannot hold weights"):
        weights.layers_of(network)


def test_only_guidance_gets_a_gradient_without_a_value():
    x = torch.zeros(1).requires_grad_()
    check_call(x, {GRADIENT_ONLY: True})
    with pytest.raises(Declined, match="takes a gradient"):
        check_call(x, {})

"""The check before the first update, and families that have no entry."""

from dataclasses import replace

import published
import pytest
import torch
from plain import assert_same_loss_and_gradients, make_pair, make_trees

from slurmrl.config.errors import Fatal
from slurmrl.models import families
from slurmrl.models.families.base import PlainAttention
from slurmrl.trainers.text import packing
from slurmrl.trainers.text.agreement import confirm
from slurmrl.trainers.text.layers import attention

MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
NO_ENTRY = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 8},
    "falcon_h1": {"mamba_d_ssm": 128, **MAMBA},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 128},
}


@pytest.mark.parametrize("family", NO_ENTRY)
def test_a_recurrent_family_without_an_entry_gets_the_right_gradient(tmp_path, monkeypatch, family):
    monkeypatch.setitem(published._SETTINGS, family, published.configs.TEXT | NO_ENTRY[family])
    policy, reference = make_pair(tmp_path, family, activation_checkpointing=True)
    confirm(policy)
    assert not policy.packs
    assert_same_loss_and_gradients(policy, reference, make_trees(1, 5))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "gemma4", "gpt_oss", "deepseek_v3"])
def test_a_sound_family_stays_packed(tmp_path, family, dtype):
    policy, _ = make_pair(tmp_path, family, dtype)
    confirm(policy)
    assert policy.packs


def claims_to_be_plain(monkeypatch):
    for name in ("lfm2", "granite"):
        monkeypatch.setitem(families.FAMILIES, name, PlainAttention)


def convolution_runs_on(monkeypatch):
    def windows(history, segment, width, right=packing._windows):
        return right(torch.arange(history[-1] + 1).numpy(), segment, width)

    monkeypatch.setattr(packing, "_windows", windows)


def prefix_state_is_lost(monkeypatch):
    def ancestry(*parts, right=packing.Ancestry):
        return replace(made := right(*parts), parents_S=made.parents_S * 0)

    monkeypatch.setattr(packing, "Ancestry", ancestry)


def window_is_ignored(monkeypatch):
    monkeypatch.setitem(published._SETTINGS["olmo3"], "sliding_window", 4096)
    right = attention._Weighting
    monkeypatch.setattr(attention, "_Weighting", lambda scale, _, *rest: right(scale, None, *rest))


def sinks_are_ignored(monkeypatch):
    right = attention._Weighting
    monkeypatch.setattr(attention, "_Weighting", lambda *parts: right(*parts[:3], None))


FAULTS = [
    ("lfm2", claims_to_be_plain),
    ("granite", claims_to_be_plain),
    ("qwen3_5", convolution_runs_on),
    ("qwen3_next", convolution_runs_on),
    ("nemotron_h", convolution_runs_on),
    ("qwen3_5", prefix_state_is_lost),
    ("olmo3", window_is_ignored),
    ("gpt_oss", sinks_are_ignored),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "plant"), FAULTS)
def test_a_packing_fault_is_caught_and_padding_takes_over(
    tmp_path, monkeypatch, caplog, family, plant, dtype
):
    plant(monkeypatch)
    policy, reference = make_pair(tmp_path, family, dtype)
    assert policy.packs
    confirm(policy)
    assert not policy.packs and "packing is wrong for this" in caplog.text
    if dtype == "float32":
        assert_same_loss_and_gradients(policy, reference, make_trees(1, 5))


def test_a_model_that_padding_disturbs_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setitem(published._SETTINGS["granite"], "is_causal", False)
    policy, _ = make_pair(tmp_path, "granite")
    with pytest.raises(Fatal, match="granite cannot be trained, since even in padded batches"):
        confirm(policy)

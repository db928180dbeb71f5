"""The MTP head in the trainer: what it computes, and which runs may have one."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from plain import CPU, TEMPERATURE, make_trees
from published import make_published
from published.heads import WITH_HEAD, PlainHead

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config
from slurmrl.data.group import Branch
from slurmrl.models.checks import check_method_fits, settle_images
from slurmrl.models.families.mtp import is_of_head
from slurmrl.models.files import load_tokenizer_and_config
from slurmrl.models.shape import read_shape
from slurmrl.rollout.usage import Usage
from slurmrl.trainers.algorithms.objective import make_objective
from slurmrl.trainers.algorithms.tokens import Tokens
from slurmrl.trainers.metrics.speed import worker_metrics
from slurmrl.trainers.text import mtp
from slurmrl.trainers.text.batching import Tree, TreeCompletion
from slurmrl.trainers.text.networks import Trained

CONFIG = Config().with_values(
    {"mtp.train": True, "rollout.temperature": TEMPERATURE, "model.images": False}
)
TREES = make_trees(seed=1, count=4)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return make_published(tmp_path_factory.mktemp("glm"), "glm4_moe", "float32")


def drafted(networks, trees):
    outputs = networks(trees, {})
    both_T2 = torch.stack([outputs["draft_kl"], outputs["draft_overlap"]], 1)
    return both_T2[outputs["is_drafted"] > 0]


@pytest.mark.parametrize("family", WITH_HEAD)
def test_packed_or_padded_it_computes_the_plain_formula(tmp_path, family):
    make_published(tmp_path, family, "float32")
    expected = PlainHead(tmp_path, family).compare(TREES, TEMPERATURE)
    networks = Trained(CONFIG, tmp_path, "float32", {}, CPU)
    torch.testing.assert_close(drafted(networks, TREES), expected, rtol=0, atol=2e-4)
    networks.main.stop_packing()
    torch.testing.assert_close(drafted(networks, TREES), expected, rtol=0, atol=2e-4)
    held = networks.main.model.state_dict().values()
    assert read_shape(tmp_path, mtp=True).parameters == sum(each.numel() for each in held)


def test_in_an_episode_it_drafts_only_the_models_own_tokens(glm):
    prompt, rest, own = np.arange(3, 7), np.arange(20, 30), np.array([0, 1, 2, 7, 8, 9])
    whole = Tree(prompt, [TreeCompletion(rest, np.zeros(10), 0.0)])
    branch = Branch(np.append(prompt[-1], rest[:-1]), own)
    episode = Tree(prompt, [TreeCompletion(rest[own], np.zeros(6), 0.0, branches=[branch])])
    networks = Trained(CONFIG, glm, "float32", {}, CPU)
    expected = drafted(networks, [whole])[own[1:] - 1]
    torch.testing.assert_close(drafted(networks, [episode, episode]), expected.repeat(2, 1))


def test_only_the_head_has_a_gradient_from_its_loss(glm):
    trees = [
        replace(tree, completions=[replace(each, advantage=0.0) for each in tree.completions])
        for tree in TREES
    ]
    networks, tokens = Trained(CONFIG, glm, "float32", {}, CPU), Tokens(trees, CPU)
    tokens.outputs = networks(trees, {})
    terms, metrics, count = make_objective(CONFIG)(tokens)
    sum(terms.values()).backward()
    found = {name: each.grad.clone() for name, each in networks.named().items()}
    assert {name for name in found if found[name].any()} == set(filter(is_of_head, found))
    kl, overlap = drafted(networks, trees).mean(0).tolist()
    assert metrics["mtp_loss"].item() / count == pytest.approx(kl)
    assert metrics["mtp_agreement"].item() / count == pytest.approx(overlap)


@pytest.mark.full
def test_compiled_it_gives_the_same_loss_and_gradient(glm):
    found = []
    for compiles in (False, True):
        config = CONFIG.with_values({"trainer.compile": compiles})
        networks = Trained(config, glm, "float32", {}, CPU)
        assert networks.main.compiles == compiles
        (both := drafted(networks, TREES))[:, 0].sum().backward()
        found.append([both, *(p.grad for name, p in networks.named().items() if is_of_head(name))])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_the_written_out_gradient_is_autograds(monkeypatch):
    monkeypatch.setattr(mtp, "FRUGAL_LOGITS_CHUNK", 6 * 50)  # three tokens at a time
    head, policy, weight = (
        torch.randn(10, 8, requires_grad=True),
        torch.randn(10, 8),
        torch.randn(50, 8),
    )
    log_q, log_p = ((each @ weight.T / TEMPERATURE).log_softmax(1) for each in (head, policy))
    expected = (log_p.exp() * (log_p - log_q)).sum(1)
    found = mtp._Divergence.apply(head, policy, weight, 1 / TEMPERATURE, mtp._compare)[0]
    upstream = torch.randn(10)
    gradients = (torch.autograd.grad(each, head, upstream) for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def check(folder, **values):
    check_method_fits(CONFIG.with_values(values), folder, load_tokenizer_and_config(folder)[1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lora.rank": 4}, "under lora"),
        ({"algorithm.name": "dpo"}, "needs RL or SFT"),
        ({"rollout.fp8_weights": True}, "fp8_weights"),
        ({"rollout.top_p": 0.9}, "draft_tokens=0"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(glm, values, message):
    check(glm)
    with pytest.raises(BadInput, match=message):
        check(glm, **values)


def test_a_run_with_images_is_refused(glm):
    with pytest.raises(BadInput, match="shows images"):
        settle_images(CONFIG.with_values({"model.images": None}), glm, data_has_images=True)


def test_a_model_without_exactly_one_head_is_refused(tmp_path):
    with pytest.raises(BadInput, match="knows no MTP head for a llama"):
        check(make_published(tmp_path / "llama", "llama"))
    with pytest.raises(BadInput, match="comes without its MTP head"):
        check(make_published(tmp_path / "stripped", "qwen3_5_text"))
    path = make_published(tmp_path / "deep", "glm4_moe") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_nextn_predict_layers": 2}))
    with pytest.raises(BadInput, match="2 heads in a row"):
        check(path.parent)


def test_deepspeed_takes_each_groups_norm_where_clipping_expects():
    """The updates themselves are compared in test_mtp_runs.py, with `-m full`."""
    folder = Path(find_spec("deepspeed").origin).parent / "runtime/zero"
    for file, group in (("stage_1_and_2", "params_in_partition"), ("stage3", "fp16_groups")):
        source = "".join((folder / f"{file}.py").read_text().split())
        assert f"self.get_grad_norm_direct(self.averaged_gradients[i],self.{group}[i]" in source
        assert f"self.complete_grad_norm_calculation_for_cpu_offload(self.{group}[i])" in source


def test_the_acceptance_is_over_all_workers_drafts():
    def outcome(drafted, accepted):
        counts = {"drafted_tokens": drafted, "accepted_tokens": accepted}
        return SimpleNamespace(usage=Usage().take() | counts)

    assert worker_metrics([outcome(10, 9), outcome(30, 1)])["mtp_acceptance"] == 0.25
    assert "mtp_acceptance" not in worker_metrics([outcome(0, 0)])

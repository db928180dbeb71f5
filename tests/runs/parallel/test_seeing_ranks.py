"""Two real ranks, of which only one has images, and that in only one of its micro-batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from plain import per_token
from published import make_published
from published.seeing import scene
from ranks import TOKENS, TREES, UNEVEN, on_ranks, results, tensors

from slurmrl.config.schema import Config, Data, Model, Rollout
from slurmrl.models.images import as_picture
from slurmrl.models.loading import load_model
from slurmrl.models.vision import load_vision
from slurmrl.trainers.text.policy import Policy

LR = 0.5
FRUGAL = {"zero_stage": 3, "activation_checkpointing": True}
# A list has a value for each rank.
CASES = {
    "deepstack": ("qwen3_vl", {"zero_stage": 3}),
    "deepstack-zero2": ("qwen3_vl", {"zero_stage": 2}),
    "deepstack-frugal": ("qwen3_vl_moe", FRUGAL),
    "hybrid-frozen": ("qwen3_5", FRUGAL | {"freeze": [["visual"]] * 2}),
    "projector-trains": ("gemma3", {"zero_stage": 3, "freeze": [["vision_tower"]] * 2}),
    "per-layer": ("gemma4", FRUGAL),
}


def shown(model):
    vision, pictures = load_vision(model, Data()), [*map(as_picture, map(scene, (0, 1)))]
    ids = vision.expand([1, vision.mark_ids[0], 8, vision.mark_ids[0], 9], pictures, {})
    return replace(TREES[0], prompt_ids=np.array(ids), pictures=pictures)


def with_reference(shards):
    """The KL term is only there so that a reference is loaded, and its weight is next to none."""

    def annotated(tree):
        own = [replace(c, extras={"reference": c.sampler_logprobs}) for c in tree.completions]
        return replace(tree, completions=own)

    return [[[*map(annotated, batch)] for batch in shard] for shard in shards]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("seeing"), []
    for name, (family, trainer) in CASES.items():
        tree = shown(model := make_published(folder / name, family, "float32"))
        actions = [("annotate", [[tree], []], ["reference"]), ("weights-before",)]
        actions += [
            ("update", with_reference([[[tree], TREES[1:3]], UNEVEN[1]]), TOKENS, LR),
            ("weights",),
        ]
        job = {"name": name, "model": model, "trainer": trainer | {"max_grad_norm": 0}}
        jobs.append(job | {"sgd": True, "images": True, "kl": 1e-12, "actions": actions})
    on_ranks(2, folder, jobs)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_that_of_one_process(out, name):
    config = Config(model=Model(images=True), rollout=Rollout(temperature=0.7))
    model, trees = load_model(out / name, "float32", {}), [shown(out / name), *TREES[1:]]
    logprobs = Policy(model, config, torch.device("cpu"))(trees)
    weights = (logprobs.detach() - per_token(trees, "sampler_logprobs")).exp().clamp(max=2)
    (-(weights * per_token(trees, "advantage") * logprobs).sum() / TOKENS).backward()
    of_reference = [p for each in results(out, name)[0][0] for p in each["reference"]]
    assert of_reference == pytest.approx(logprobs[: len(of_reference)].tolist(), abs=1e-4)
    before, after = (tensors(out / f"{name}.{when}") for when in ("weights-before", "weights"))
    (frozen,) = CASES[name][1].get("freeze", [["no name"]])[0]
    # Files name and divide tensors in their own way, so compare the lengths of the steps.
    for is_in_part in (lambda key: "vis" in key, lambda key: "vis" not in key):
        steps = [after[key] - before[key] for key in filter(is_in_part, before)]
        named = model.named_parameters()
        trained = (p for key, p in named if is_in_part(key) and frozen not in key)
        expected = [LR * p.grad for p in trained if p.grad is not None]
        assert length(steps) == pytest.approx(length(expected), rel=1e-4, abs=1e-9)


def length(parts):
    return sum(part.double().square().sum().item() for part in parts) ** 0.5

"""Cases that any layout of ranks must compute as one rank does, on CPUs or under NCCL."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from adapted import move
from published import make_published
from published.seeing import scene
from ranks import ON_CPUS, TREES, on_ranks, results, tensors
from transformers import AutoModelForCausalLM

from slurmrl.config.schema import Config, Data, Degrees, Lora
from slurmrl.data.group import EXPERTS, KEPT
from slurmrl.models import adapters
from slurmrl.models.images import as_picture
from slurmrl.models.vision import load_vision
from slurmrl.trainers.text.batching import Tree, TreeCompletion

LR = 0.05
LORA = Lora(rank=4, expert_rank=3)
# A long prompt leaves some ranks no token to predict, and a single token leaves most experts idle.
LOPSIDED = Tree(np.arange(3, 40), TREES[1].completions[:1])
TINY = Tree(np.array([7]), [TreeCompletion(np.array([9]), np.array([-5.0]), 1.0)])
BATCHES = [TREES[:3], [LOPSIDED], [TINY]]
"""Three, so that with two or four shards of the data, one is left without."""
FRUGAL = {"zero_stage": 3, "activation_checkpointing": True}


def layout(sequence=1, tensor=1, experts=1, **trainer):
    degrees = {"sequence_parallel": sequence, "tensor_parallel": tensor, "expert_parallel": experts}
    return degrees | trainer


ALL = layout(2, 2, 4)
ALONE = [layout(2), layout(4), layout(tensor=2), layout(experts=2), layout(experts=4)]
PAIRS = [layout(2, 2), layout(2, experts=2), layout(tensor=2, experts=4)]
STAGES = [
    layout(1, 2, 2, zero_stage=1),
    layout(1, 2, 2, offload_optimizer=True),
    layout(2, 2, 2, **FRUGAL, offload_optimizer=True),
    layout(1, 2, 4, zero_stage=3),
    layout(2, zero_stage=3, shard_within_node=True),
]


def name_of(trainer):
    return "-".join(
        f"{key}={value}" for key, value in trainer.items() if value is True or value != 1
    )


def degrees_of(trainer):
    return Degrees(*(trainer.get(f"{key}_parallel", 1) for key in ("sequence", "tensor", "expert")))


def with_extras(make):
    def extended(tree):
        return replace(tree, completions=[replace(c, extras=make(c)) for c in tree.completions])

    return [[*map(extended, batch)] for batch in BATCHES]


def plain(model, folder):
    return {}


def gspo(model, folder):
    values = {"algorithm.loss": "gspo", "algorithm.entropy": 0.1, "trainer.router_balance": 0.5}
    return {"values": values, "kl": 0.1, "networks": ["reference"]}


def dpo(model, folder):
    pool = [each for tree in TREES for each in tree.completions]
    pairs = [Tree(t.prompt_ids, pool[n : n + 2], stays_together=True) for n, t in enumerate(TREES)]
    batches = [pairs[:2], pairs[2:3], pairs[3:]]
    return {"values": {"algorithm.name": "dpo"}, "networks": ["reference"], "batches": batches}


def scored(model, folder):
    return {"values": {"algorithm.name": "reward_model"}, "batches": dpo(model, folder)["batches"]}


def sft(model, folder):
    return {"values": {"algorithm.name": "sft"}}


def in_parts(model, folder):
    return {"early": TREES[3:]}


def critic(model, folder):
    batches = with_extras(lambda c: {"returns": c.sampler_logprobs / 4})
    values = {"algorithm.baseline": "critic", "critic.lr_scale": 0.1}
    return {"values": values, "networks": ["values"], "batches": batches}


def distilled(model, folder):
    values = {"distill.loss": "jsd", "distill.top_k": 8, "algorithm.score_centering": 0}
    return {"values": values, "teachers": [model], "networks": ["teacher"]}


def adapted(model, folder):
    """From an adapter, which the reference then keeps."""
    trained = adapters.add_adapter(AutoModelForCausalLM.from_pretrained(model), LORA)
    folder.mkdir()
    adapters.write_adapter(folder, move(trained, 0.05), Config(lora=LORA))
    return {"lora": replace(LORA, path=str(folder)), "kl": 0.1, "networks": ["reference"]}


def replayed(model, folder):
    """The sampler's choices of tokens, and of the first two experts, so that the others idle."""
    return replaying(lambda tokens: np.tile(np.uint8([1, 0]), (tokens, 2, 1)))


def replaying(experts):
    def recorded(each):
        kept = np.stack([each.token_ids, each.token_ids + 50, each.token_ids + 100], 1)
        return {KEPT: kept, EXPERTS: experts(len(kept))}

    batches = [
        [replace(tree, prompt_experts=experts(len(tree.prompt_ids) - 1)) for tree in batch]
        for batch in with_extras(recorded)
    ]
    return {"values": {"rollout.router_replay": True}, "batches": batches}


def drafted(model, folder):
    return {"mtp": True}


def shown(model, folder):
    vision, pictures = load_vision(model, Data()), [*map(as_picture, map(scene, (0, 1)))]
    ids = vision.expand([1, vision.mark_ids[0], 8, vision.mark_ids[0], 9], pictures, {})
    tree = replace(TREES[0], prompt_ids=np.array(ids), pictures=pictures)
    return {"images": True, "batches": [[TREES[1], tree], *BATCHES[1:]]}


def run(folder, cases, environment=ON_CPUS):
    """Each case is a family, a method, and a list of trainers' settings for four ranks."""
    one, four = [], []
    for family, method, trainers in cases:
        if not (model := folder / family).exists():
            make_published(model, family, "float32", quantization=None)
        name = f"{family}-{method.__name__}"
        job = {"model": model, "sgd": True, "images": False} | method(model, folder / name)
        learn = (
            "learn",
            job.pop("batches", BATCHES),
            job.pop("networks", []),
            LR,
            job.pop("early", ()),
        )
        job["actions"] = [("weights-before",), learn, learn, ("weights",), ("inspect",)]
        usual = {"max_grad_norm": 0.5, "compile": False}
        one.append(job | {"name": name, "trainer": usual})
        four += [job | {"name": f"{name}-{name_of(t)}", "trainer": usual | t} for t in trainers]
    on_ranks(1, folder, one, environment)
    on_ranks(4, folder, four, environment)


def errors_in_bfloat16(folder, family, trainers, environment=ON_CPUS):
    """Of each trainer's gradient, against one rank's. Adam's first moment keeps it in float32.

    The experts are replayed. Otherwise rounding would send a token to another one now and then,
    which among so few tokens would hide any smaller error."""
    random, every = np.random.default_rng(0), np.arange(8, dtype=np.uint8)
    job = replaying(lambda n: random.permuted(np.tile(every, (n, 2, 1)), axis=2)[..., :2])
    job |= {"model": make_published(folder / family, family, quantization=None), "images": False}
    job["actions"] = [("learn", job.pop("batches"), [], 0.0), ("state",)]
    job["stored_dtype"] = "bfloat16"
    jobs = [
        job | {"name": str(number), "trainer": trainer | {"dtype": "bfloat16", "max_grad_norm": 0}}
        for number, trainer in enumerate([{}, *trainers])
    ]
    on_ranks(1, folder, jobs[:1], environment)
    on_ranks(4, folder, jobs[1:], environment)
    expected, *found = (
        torch.cat([t.flatten() for key, t in sorted(state.items()) if key.startswith("exp_avg/")])
        for state in (tensors(folder / f"{each['name']}.state") for each in jobs)
    )
    errors = [((each - expected).norm() / expected.norm()).item() for each in found]
    print(f"{family}: the gradients are off by", *(f"{error:.1e}" for error in errors))
    return errors


def each_of(cases):
    """Parameters for a test of `assert_as_one_rank`."""
    names = [(f"{family}-{method.__name__}", trainers) for family, method, trainers in cases]
    return [pytest.param(n, t, id=f"{n}-{name_of(t)}") for n, trainers in names for t in trainers]


def assert_as_one_rank(folder, name, trainer, tolerance=1e-3):
    own = f"{name}-{name_of(trainer)}"
    (expected,), found = results(folder, name, 1), results(folder, own, 4)
    for step in range(2):
        rows = [rank[step] for rank in found[:: degrees_of(trainer).row]]
        for key in expected[step].keys() - {"peak_bytes", "skipped"}:
            is_summed = not key.startswith(("grad_norm", "expert_", "router_"))
            value = sum(row.get(key, 0) for row in rows) if is_summed else rows[0][key]
            assert value == pytest.approx(expected[step][key], rel=tolerance, abs=1e-4), key
    before, after = (tensors(folder / f"{name}.{each}") for each in ("weights-before", "weights"))
    torch.testing.assert_close(tensors(folder / f"{own}.weights-before"), before, rtol=0, atol=0)
    steps = {key: (after[key] - before[key]).float().norm() for key in before}
    floor, ended = max(steps.values()) / 100, tensors(folder / f"{own}.weights")
    assert floor > 1e-6 and ended.keys() == after.keys()
    for key, step in steps.items():
        assert (ended[key] - after[key]).float().norm() < tolerance * max(step, floor), key

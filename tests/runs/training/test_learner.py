"""DeepSpeed on real ranks, against plain PyTorch."""

from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from adapted import move, trained_parameters
from plain import per_token, plain_logprobs
from ranks import TOKENS, TREES, UNEVEN, on_ranks, results, tensors
from safetensors.torch import load_file
from tiny_chat import make_seeing_model, noise
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from slurmrl.config.schema import Config, Lora, Rollout
from slurmrl.models import adapters
from slurmrl.models.images import as_picture
from slurmrl.models.loading import load_model
from slurmrl.protocol.weights.deltas import read_version
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.rollout.engines.base import Request
from slurmrl.rollout.engines.transformers_engine import TransformersEngine
from slurmrl.rollout.weights.replica import Replica
from slurmrl.trainers.text.batching import Tree, make_micro_batches
from slurmrl.trainers.text.policy import Policy

LR, TEMPERATURE = 0.5, 0.7
PARITY = {
    **{f"zero{n}": {"zero_stage": n, "max_grad_norm": 0} for n in (1, 2, 3)},
    **{f"zero{n}-clipped": {"zero_stage": n, "max_grad_norm": 0.1} for n in (1, 2, 3)},
    **{
        f"zero{n}-one-compiles": {"zero_stage": n, "max_grad_norm": 0, "compile": [True, False]}
        for n in (1, 2)
    },
    **{
        f"zero{n}-frugal": {
            "zero_stage": n,
            "max_grad_norm": 0,
            "offload_optimizer": True,
            "activation_checkpointing": True,
        }
        for n in (1, 2, 3)
    },
}
IN_PARTS = [f"zero{n}-{kind}" for n in (2, 3) for kind in ("clipped", "frugal")]
PRECISIONS = {f"zero{n}-{d}": (n, d) for n in (1, 2, 3) for d in ("float32", "bfloat16")}
FAMILIES = {
    "gpt2": {},  # dropout, and learnt positions
    "gpt_neox": {"tie_word_embeddings": False},
    "gemma2": {"head_dim": 32, "sliding_window": 4},  # capped logits
    "granite": {},  # no entry, and so not packed
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
# More experts than a micro-batch has tokens.
SPARSE = {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
BALANCE = 0.5
UNUSUAL = {
    "zero2": {"zero_stage": 2},
    "zero3": {"zero_stage": 3},
    "zero3-frugal": {"zero_stage": 3, "activation_checkpointing": True},
}
LORA = Lora(rank=4, expert_rank=3)


# Of these, only the first micro-batch of the first rank has an image.
SHOWN = replace(
    TREES[0], prompt_ids=np.array([1, -1, -2, -3, -4, 9]), pictures=[as_picture(noise(0))]
)
MIXED = [[[SHOWN], TREES[1:3]], UNEVEN[1]]


def update(ranks, lr=1e-2, trees=TREES):
    return ("update", make_micro_batches(trees, ranks, 40, packs=True), TOKENS, lr)


def part(trees):
    tokens = sum(len(each.token_ids) for tree in trees for each in tree.completions)
    return make_micro_batches(trees, 2, 40, packs=True), tokens


def with_any_reference(shards):
    shards = deepcopy(shards)
    for each in (c for shard in shards for batch in shard for t in batch for c in t.completions):
        each.extras["reference"] = each.sampler_logprobs
    return shards


@pytest.fixture(scope="module")
def out(tmp_path_factory, model):
    """Starting ranks takes longer than all their work, so three starts serve every test."""
    folder = tmp_path_factory.mktemp("ranks")
    # Odd sizes, which two ranks cannot divide evenly.
    fp32 = tiny.make_model(folder / "fp32", dtype="float32", hidden_size=66, head_dim=32)
    odd = tiny.make_model(folder / "odd", hidden_size=33, num_attention_heads=1, head_dim=32,
                          num_key_value_heads=1, intermediate_size=301)  # fmt: skip
    two, one, back = [], [], []
    for name, trainer in PARITY.items():
        actions = [("update", UNEVEN, TOKENS, LR)] * 2 + [("weights",)]
        two.append(
            {"name": name, "model": fp32, "trainer": trainer, "actions": actions, "sgd": True}
        )
    for name in IN_PARTS:  # between two parts, a reference may run, and a stop may save
        first, judge = ("accumulate", *part(TREES[:1])), ("annotate", [TREES[:2], []], ["proximal"])
        rest = [("accumulate", *part(TREES[1:2])), ("update", *part(TREES[2:]), LR)]
        job = {"model": fp32, "trainer": PARITY[name]}
        actions = [first, *rest, first, judge, *rest, ("weights",)]
        two.append(job | {"name": f"{name}-parts", "actions": actions, "sgd": True})
        actions = [update(2), ("state",), first, ("state-between",)]
        two.append(job | {"name": f"{name}-stop", "actions": actions})
    poisoned = [replace(TREES[0].completions[0], advantage=float("nan"))]
    poison = [replace(TREES[0], completions=poisoned), *TREES[1:]]
    for name, (stage, dtype) in PRECISIONS.items():
        job = {"model": odd, "stored_dtype": "bfloat16"}
        job["trainer"] = {"zero_stage": stage, "dtype": dtype}
        after = [update(2, trees=poison), ("state-skipped",), update(2), ("state-next",)]
        after += [("weights-next",), update(2, 1e-5), ("delta-1", "weights-next")]
        after += [update(2, 1e-5), ("delta-2", "delta-1"), ("weights-last",)]
        actions = [update(2), update(2), ("state",), ("weights",), *after]
        two.append(job | {"name": name, "actions": actions})
        actions = [("load", f"{name}.state"), ("state",), ("weights",)]
        one.append(job | {"name": f"{name}-one", "actions": actions})
        actions = [("load", f"{name}-one.state"), ("state",), update(2), ("state-next",)]
        back.append(job | {"name": f"{name}-back", "actions": actions})
    huge = [replace(TREES[0], completions=[replace(poisoned[0], advantage=1e25)]), *TREES[1:]]
    job = {"name": "huge", "model": odd, "stored_dtype": "bfloat16"}
    job["trainer"] = {"zero_stage": 3, "dtype": "bfloat16", "max_grad_norm": 0}
    two.append(job | {"actions": [update(2, trees=huge), ("state",)]})
    for family, settings in FAMILIES.items():
        source = tiny.make_model(folder / family, family, "float32", **settings)
        for stage in (2, 3):
            actions = [("weights-before",), update(2), ("weights",), update(2, lr=0)]
            job = {"model": source, "trainer": {"zero_stage": stage}, "actions": actions}
            two.append(job | {"name": f"{family}{stage}"})
    sparse = tiny.make_model(folder / "sparse", "qwen3_moe", "float32", **SPARSE)
    seeing = make_seeing_model(folder / "seeing")
    for name, trainer in UNUSUAL.items():
        for source, batches, own in (
            (sparse, UNEVEN, {"router_balance": BALANCE}),
            (seeing, MIXED, {}),
        ):
            job = {"model": source, "trainer": trainer | own | {"max_grad_norm": 0}, "sgd": True}
            actions = [("update", batches, TOKENS, LR), ("weights",)]
            two.append(job | {"name": f"{source.name}-{name}", "actions": actions})
    adapted = adapters.add_adapter(AutoModelForCausalLM.from_pretrained(sparse), LORA)
    (begun := folder / "adapter").mkdir()
    adapters.write_adapter(begun, move(adapted, 0.05), Config(lora=LORA))
    for name, trainer in UNUSUAL.items():
        job = {"model": sparse, "trainer": trainer | {"max_grad_norm": 0}, "sgd": True, "kl": 1e-9}
        judge = ("annotate", [TREES[:2], []], ["reference"])
        actions = [judge, ("update", with_any_reference(UNEVEN), TOKENS, LR), ("weights",), judge]
        for start, path in (("new", None), ("begun", str(begun))):
            own = {"name": f"{start}-{name}", "lora": replace(LORA, path=path)}
            two.append(job | own | {"actions": actions})
    for stage, dtype in product((2, 3), ("float32", "bfloat16")):
        job = {"model": odd, "stored_dtype": "bfloat16", "kl": 0.1, "teachers": [model]}
        judge = ("annotate", [TREES[:2], []], ["reference", "teacher"])
        job |= {"trainer": {"zero_stage": stage, "dtype": dtype}, "name": f"frozen{stage}-{dtype}"}
        two.append(job | {"actions": [("inspect",), judge, judge]})
    on_ranks(2, folder, two)
    on_ranks(1, folder, one)
    on_ranks(2, folder, back)
    return folder


@pytest.mark.parametrize("name", PARITY)
def test_two_ranks_with_uneven_micro_batches_equal_plain_pytorch(out, name):
    model = AutoModelForCausalLM.from_pretrained(out / "fp32")
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for _ in range(2):
        own = plain_logprobs(model, TREES, TEMPERATURE)
        weights = (own.detach() - per_token(TREES, "sampler_logprobs")).exp().clamp(max=2)
        (-(weights * per_token(TREES, "advantage") * own).sum() / TOKENS).backward()
        norm = torch.nn.utils.clip_grad_norm_(
            model.parameters(), PARITY[name]["max_grad_norm"] or 1e9
        )
        optimizer.step()
        optimizer.zero_grad()
    before, after = load_file(out / "fp32/model.safetensors"), tensors(out / f"{name}.weights")
    assert norm > 0.1
    assert results(out, name)[0][-1]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert after.keys() == before.keys()
    for key, parameter in model.named_parameters():
        expected, actual = parameter.detach() - before[key], after[key] - before[key]
        assert (actual - expected).norm() < 1e-3 * expected.norm(), key


@pytest.mark.parametrize("name", IN_PARTS)
def test_an_update_in_parts_equals_the_whole(out, name):
    before = load_file(out / "fp32/model.safetensors")
    whole, parts = (tensors(out / f"{each}.weights") for each in (name, f"{name}-parts"))
    for key, start in before.items():
        assert (parts[key] - whole[key]).norm() < 1e-3 * (whole[key] - start).norm(), key
    one, several = ([own[-1] for own in results(out, each)] for each in (name, f"{name}-parts"))
    assert several[0]["grad_norm"] == pytest.approx(one[0]["grad_norm"], rel=1e-3)
    assert sum(r["loss"] for r in several) == pytest.approx(sum(r["loss"] for r in one), rel=1e-3)
    saved, later = (tensors(out / f"{name}-stop.{each}") for each in ("state", "state-between"))
    assert all(torch.equal(later[key], tensor) for key, tensor in saved.items())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_zero3_shards_the_reference_and_teachers_and_they_say_the_same(out, dtype):
    (whole, *expected), _ = results(out, f"frozen2-{dtype}")
    (sharded, *found), (other, *nothing) = results(out, f"frozen3-{dtype}")
    assert found == expected and set(found[0][0]) == {"reference", "teacher"}
    assert nothing == [[], []] and len(whole["frozen_elements"]) == 2
    for rank in (sharded, other):
        halves = [elements / 2 for elements in whole["frozen_elements"]]
        assert rank["frozen_elements"] == pytest.approx(halves, rel=0.01)


@pytest.mark.parametrize("stage", [2, 3])
def test_zeros_group_has_the_timeout_that_the_ranks_met_with(out, stage):
    assert [rank[0]["timeout"] for rank in results(out, f"frozen{stage}-float32")] == [4321] * 2


def assert_one_step_on(loss, model, before, after):
    loss.backward()
    steps = {name: -LR * each.grad for name, each in model.named_parameters()}
    for key, expected in revert_weight_conversion(model, steps).items():
        assert (after[key] - before[key] - expected).norm() < 1e-3 * expected.norm() + 1e-6, key


def policy_loss(logprobs, trees):
    weights = (logprobs.detach() - per_token(trees, "sampler_logprobs")).exp().clamp(max=2)
    return -(weights * per_token(trees, "advantage") * logprobs).sum() / TOKENS


@pytest.mark.parametrize("name", UNUSUAL)
def test_two_ranks_train_experts_of_which_some_get_no_token(out, name):
    model, balance, counts = AutoModelForCausalLM.from_pretrained(out / "sparse"), 0, 0
    for tree in TREES:
        for ids in (each.token_ids for each in tree.completions):
            whole = torch.tensor([[*tree.prompt_ids, *ids[:-1]]])
            logits = torch.stack(model(whole, output_router_logits=True).router_logits)[
                :, -len(ids) :
            ]
            picks = torch.nn.functional.one_hot(logits.topk(2).indices, 64).sum((1, 2))
            by_layer = (picks * 64 / (2 * len(ids)) * logits.softmax(2).mean(1)).sum(1)
            balance, counts = balance + by_layer.mean() * len(ids) / TOKENS, counts + picks
    loss = policy_loss(plain_logprobs(model, TREES, TEMPERATURE), TREES) + BALANCE * balance
    before, after = (
        load_file(out / "sparse/model.safetensors"),
        tensors(out / f"sparse-{name}.weights"),
    )
    assert_one_step_on(loss, model, before, after)
    assert any(torch.equal(before[key], after[key]) for key in before if ".experts." in key)
    for (metrics,) in results(out, f"sparse-{name}"):
        assert metrics["router_balance"] == pytest.approx(balance.item(), rel=1e-4)
        assert metrics["expert_idle_share"] == (counts == 0).float().mean() > 0
        busiest = (counts.amax(1) / counts.float().mean(1)).mean().item()
        assert metrics["expert_load_max"] == pytest.approx(busiest)


@pytest.mark.parametrize("name", UNUSUAL)
def test_two_ranks_train_an_adapter_on_those_experts_and_keep_its_reference(out, name):
    from peft import PeftModel

    def assert_reference_is(start, model):
        expected = plain_logprobs(model, TREES[:2], TEMPERATURE).tolist()
        for judged in results(out, f"{start}-{name}")[0][::2]:  # before the update, and after it
            found = [value for row in judged for value in row["reference"]]
            assert found == pytest.approx(expected, abs=1e-4)

    assert_reference_is("new", model := AutoModelForCausalLM.from_pretrained(out / "sparse"))
    assert_reference_is("begun", PeftModel.from_pretrained(model, out / "adapter", "default", True))
    policy_loss(plain_logprobs(model, TREES, TEMPERATURE), TREES).backward()
    after = tensors(out / f"begun-{name}.weights")
    for key, before in trained_parameters(model).items():
        step = -LR * before.grad
        assert (after[key] - before - step).norm() < 1e-3 * step.norm(), key
        if "experts.lora_A" in key:
            assert 0 < (after[key] == before).all(1).float().mean() < 1


@pytest.mark.parametrize("name", UNUSUAL)
def test_two_ranks_train_on_images_that_only_one_of_them_has(out, name):
    model = load_model(out / "seeing", "float32", {})
    config, trees = Config(rollout=Rollout(temperature=TEMPERATURE)), [SHOWN, *TREES[1:]]
    loss = policy_loss(Policy(model, config, torch.device("cpu"))(trees), trees)
    before, after = (
        load_file(out / "seeing/model.safetensors"),
        tensors(out / f"seeing-{name}.weights"),
    )
    assert_one_step_on(loss, model, before, after)
    tower = "model.vision_model.embeddings.patch_embedding.weight"
    assert not torch.equal(before[tower], after[tower])


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_checkpoint_moves_from_two_ranks_to_one_and_back(out, name):
    saved = read_manifest(out / f"{name}.state")
    assert len(saved.shards) > 1
    assert saved.state == {"optimizer_steps": 2}
    assert all(tensor.any() for tensor in tensors(out / f"{name}.state").values())
    assert read_manifest(out / f"{name}-one.state") == saved
    assert read_manifest(out / f"{name}-back.state") == saved
    assert read_manifest(out / f"{name}-one.weights") == read_manifest(out / f"{name}.weights")
    following = read_manifest(out / f"{name}.state-next")
    assert read_manifest(out / f"{name}-back.state-next") == following != saved


@pytest.mark.parametrize("name", PRECISIONS)
def test_published_weights_are_the_master_weights_in_the_stored_dtype(out, name):
    state = tensors(out / f"{name}.state")
    for key, published in tensors(out / f"{name}.weights").items():
        master = state[f"weight/{key}"]
        assert torch.equal(published, master.bfloat16())
        assert not torch.equal(published.float(), master)


@pytest.mark.parametrize("name", PRECISIONS)
def test_a_gradient_that_is_not_finite_on_one_rank_changes_nothing(out, name):
    for rank in results(out, name):
        assert [step["skipped"] for step in rank] == [False, False, True, False, False, False]
    assert read_manifest(out / f"{name}.state-skipped") == read_manifest(out / f"{name}.state")


def test_a_gradient_whose_square_overflows_leaves_adams_state_finite(out):
    assert all(tensor.isfinite().all() for tensor in tensors(out / "huge.state").values())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_families_publish_under_their_files_names_and_agree_with_the_sampler(
    out, family, stage
):
    original = load_file(out / family / "model.safetensors")
    torch.testing.assert_close(tensors(out / f"{family}{stage}.weights-before"), original)

    config = Config(rollout=Rollout(max_new_tokens=6))
    engine = TransformersEngine(out / family, config, "float32", torch.device("cpu"), [2])
    engine.on_replicas(Replica.load, [out / f"{family}{stage}.weights"])
    model = engine._model
    gap = (plain_logprobs(model, TREES, TEMPERATURE) - per_token(TREES, "sampler_logprobs")).abs()
    seen_by_trainer = sum(rank[1]["logprob_gap"] for rank in results(out, f"{family}{stage}"))
    assert seen_by_trainer == pytest.approx(gap.sum().item(), rel=1e-4)

    requests = [
        Request(0, [1, 5, 6, 7, 8, 9], [1, 2, 3], TEMPERATURE),
        Request(1, [1, 9], [4], TEMPERATURE),
    ]
    for request, group in zip(requests, generate(engine, requests), strict=True):
        for made in group:
            tree = Tree(request.prompt_ids, [made])
            expected = plain_logprobs(model, [tree], TEMPERATURE)
            assert made.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    greedy = [replace(request, temperature=0) for request in requests]
    for request, group in zip(greedy, generate(engine, greedy), strict=True):
        alone = generate(engine, [request])[0][0]
        assert group[0].logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def generate(engine, requests):
    finished = {}
    for request in requests:
        engine.add(request)
    while len(finished) < len(requests):
        finished.update(engine.step())
    return [finished[request.key] for request in requests]


@pytest.mark.parametrize("name", PRECISIONS)
def test_two_ranks_deltas_add_up_to_their_full_weights(out, name):
    route = [out / f"{name}.{each}" for each in ("weights-next", "delta-1", "delta-2")]
    full = out / f"{name}.weights-last"
    assert len(read_manifest(route[-1]).shards) > 1
    assert read_manifest(route[-1]).size < read_manifest(full).size / 5
    torch.testing.assert_close(dict(read_version(route)), tensors(full), rtol=0, atol=0)
    assert read_manifest(full) != read_manifest(route[0])

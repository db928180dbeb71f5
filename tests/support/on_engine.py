"""An engine with a follower and made-up versions. As a script, it checks vLLM."""

import itertools
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import tiny
import torch
from plain import per_token, plain_logprobs, share_kept
from published import make_published
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion
from versions import Publisher, nudge

from slurmrl.config.errors import Fatal
from slurmrl.config.schema import Config, Lora, Rollout, Trainer
from slurmrl.models import adapters
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.protocol.weights.versions import parse_name
from slurmrl.rollout.engines.base import Request
from slurmrl.rollout.engines.transformers_engine import TransformersEngine
from slurmrl.rollout.usage import Usage
from slurmrl.rollout.weights.delta_follower import DeltaFollower
from slurmrl.trainers.text.batching import Tree

ON_GPU = torch.cuda.is_available()
TOLERANCE = 0.1 if ON_GPU else 1e-3
CONFIG = Config(
    trainer=Trainer(dtype="auto" if ON_GPU else "float32"), rollout=Rollout(max_new_tokens=12)
)


def transformers_engine(model):
    return TransformersEngine(model, CONFIG, "float32", torch.device("cpu"), [])


def vllm_engine(model, config=CONFIG):
    from slurmrl.rollout.engines.vllm.engine import VllmEngine

    memory = torch.cuda.mem_get_info()[1] if ON_GPU else None
    facts = Facts("", 0, "bfloat16", [], None, 100, {})
    return VllmEngine(model, config, facts, 0, memory, WorkerPlan(1 << 26, sleeps=ON_GPU))


class Bench:
    def __init__(self, folder, family="llama", make_engine=transformers_engine, **settings):
        torch.manual_seed(0)
        self.model = tiny.make_model(folder / "model", family, eos_token_id=None, **settings)
        self.weights = {
            n: t.clone() for n, t in load_file(self.model / "model.safetensors").items()
        }
        self.publisher, self.versions, self.loads = Publisher(folder / "weights"), {}, 0
        self.process = SimpleNamespace(
            run=SimpleNamespace(weights=folder / "weights"),
            scratch=folder,
            config=CONFIG,
            assignment=SimpleNamespace(poll_seconds=0),
            report=self._count_loads,
        )
        if make_engine:
            self.engine = make_engine(self.model)
            self.follower = DeltaFollower(self.process, self.engine, Usage())

    def publish(self, share=0.05):
        name = self.publisher.publish(nudge(self.weights, share)).name
        self.versions[name] = {key: tensor.clone() for key, tensor in self.weights.items()}
        return name

    def reach(self, name):
        deadline = time.monotonic() + 30
        while self.follower.held != name:
            assert time.monotonic() < deadline
            self.follower.approach(name)

    def assert_holds(self, name):
        held = revert_weight_conversion(self.engine._model, self.engine._model.state_dict())
        for key, tensor in self.versions[name].items():
            assert torch.equal(held[key], tensor.float()), key

    def _count_loads(self, is_loading=False):
        self.loads += is_loading


def model_at(bench, name):
    model = AutoModelForCausalLM.from_pretrained(bench.model, dtype="float32")
    model.load_state_dict(bench.versions[name], strict=False)
    return model


def logprobs_under(bench, name, prompt, made):
    return plain_logprobs(model_at(bench, name), [Tree(prompt, [made])], temperature=1)


def check_tokens_in_flight(bench):
    """Only the final norm changes, so the KV cache stays valid, and each token can be checked."""
    first = bench.publish()
    bench.weights["model.norm.weight"] *= -4
    second = bench.publish(share=0)
    bench.reach(first)
    prompt = [1, *range(3, 40), *range(3, 23)]  # its completion runs into a new block of the cache
    bench.engine.add(Request("early", prompt, [1, 2, 3], 1.0))
    for _ in range(5):
        assert bench.engine.step() == []
    bench.reach(second)
    assert bench.loads == 1
    bench.engine.add(Request("late", prompt, [4], 1.0))
    finished = {}
    while len(finished) < 2:
        finished.update(bench.engine.step())
    assert [each.versions for each in finished["early"]] == [[0] * 5 + [1] * 7] * 3
    assert finished["late"][0].versions == [1] * 12
    for made in (*finished["early"], *finished["late"]):
        by_version = [logprobs_under(bench, name, prompt, made) for name in (first, second)]
        expected = torch.stack(by_version)[made.versions, range(12)]
        error = (expected - torch.tensor(made.logprobs)).abs().max()
        assert error < TOLERANCE < (by_version[0] - by_version[1]).abs().mean()


def check_abort_and_sleep(bench, level):
    """Only on a GPU does vLLM give up its memory, and at level 2 its weights with it."""
    bench.engine._sleep_level, loads = level, bench.loads
    bench.engine.add(Request("abandoned", [1, 5], [1, 2], 1.0))
    bench.engine.step()
    bench.engine.abort()
    if not bench.engine.sleep():
        bench.follower.forget()
    bench.engine.wake()
    bench.reach(name := bench.publish())
    assert (bench.loads > loads) == (ON_GPU and level == 2)
    bench.engine.add(Request("next", prompt := [1, 5], [1], 1.0))
    while not (finished := bench.engine.step()):
        pass
    ((key, (made,)),) = finished
    errors = (logprobs_under(bench, name, prompt, made) - torch.tensor(made.logprobs)).abs()
    assert key == "next" and errors.max() < TOLERANCE, errors


def check_early_ends_and_penalties(bench):
    engine, prompt, finished = bench.engine, [1, 5, 6], {}
    bench.reach(name := bench.publish())
    engine.add(Request("cancelled", prompt, [1], 1.0))
    engine.add(Request("short", prompt, [2], 1.0, max_tokens=3))
    engine.add(Request("stopped", prompt, [3], 1.0, is_done=lambda ids: len(ids) == 5))
    engine.add(Request("penalised", prompt, [4], 1.0, penalties=(-1.0, -2.0)))
    engine.step()
    engine.cancel("cancelled")
    while engine.is_busy():
        finished |= {key: made for key, (made,) in engine.step()}
    lengths = {key: len(made.token_ids) for key, made in finished.items()}
    assert lengths == {"short": 3, "stopped": 5, "penalised": 12} and engine.has_room()
    model = model_at(bench, name)
    ids = torch.tensor((made := finished["penalised"]).token_ids)
    logits = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    counts = (seen := torch.nn.functional.one_hot(ids, logits.shape[1])).cumsum(0) - seen
    expected = (logits + (counts > 0) + 2 * counts).log_softmax(1)[range(12), ids]
    assert (expected - torch.tensor(made.logprobs)).abs().max() < TOLERANCE


def check_bursts(bench):
    """Each token of a burst has the log-prob and the version that it would have had alone, through
    stop tokens, length limits, early ends, preemptions, late requests and a change of weights."""
    from slurmrl.rollout.engines.vllm import bursts

    engine, names = bench.engine, [bench.publish()]
    bench.weights["model.norm.weight"] *= -2  # this leaves the KV cache valid
    names.append(bench.publish(share=0))
    bench.reach(names[0])
    scheduler, calls = engine._core.engine_core.scheduler, itertools.count(1)
    allocate = scheduler.kv_cache_manager.allocate_slots
    requests = [
        Request(key, [1, *range(3, 5 + 3 * key)], [0] * 8, 1.0, max_tokens=(100, 37, 100)[key % 3])
        for key in range(12)
    ]
    requests[2] = replace(requests[2], is_done=lambda ids: len(ids) == 21)
    finished, waiting = {}, list(requests)
    with (
        patch.object(engine, "_stops", [7]),
        patch.object(bursts, "_LITTLE_WAITING", 2),
        patch.object(bursts, "_joined", wraps=bursts._joined) as joined,
        patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt,
        patch.object(
            scheduler.kv_cache_manager,
            "allocate_slots",
            lambda *a, **k: allocate(*a, **k) if next(calls) % 211 else None,
        ),
    ):
        for step in itertools.count():
            while len(waiting) > (2 if step < 6 else 0):
                engine.add(waiting.pop(0))
            if step == 8:
                bench.reach(names[1])
            finished.update(engine.step())
            if not engine.is_busy():
                break
    lengths = Counter(len(call.args[0]) for call in joined.call_args_list)
    print(f"bursts by length: {dict(lengths)}; {preempt.call_count} preemptions")
    assert lengths[bursts.MOST_STEPS] >= 2 and preempt.call_count
    first, seen = parse_name(names[0])[1], Counter()
    for request in requests:
        trees = [Tree(request.prompt_ids, finished[request.key])]
        expected = torch.stack([plain_logprobs(model_at(bench, n), trees, 1) for n in names])
        versions = per_token(trees, "versions").long() - first
        error = expected[versions, range(len(versions))] - per_token(trees, "logprobs")
        assert error.abs().max() < 2 * TOLERANCE
        seen.update(versions.tolist())
        for made in finished[request.key]:
            room = scheduler.max_model_len - len(request.prompt_ids)
            limit = 21 if request.is_done else min(request.max_tokens, room)
            assert 7 not in made.token_ids[:-1] and len(made.token_ids) <= limit
            assert made.token_ids[-1] == 7 or len(made.token_ids) == limit
    assert min(seen[0], seen[1]) > 100
    assert scheduler.kv_cache_manager.usage == 0


def check_small_adapter(folder):
    """In bfloat16, an adapter that changes each output by less than half a step still counts."""
    config = Config(trainer=Trainer(dtype="bfloat16"), rollout=Rollout(max_new_tokens=2))
    config = config.with_values({"lora": Lora(rank=8)})
    engine = vllm_engine(model := tiny.make_model(folder / "model", eos_token_id=None), config)
    trained = adapters.add_adapter(AutoModelForCausalLM.from_pretrained(model), config.lora)
    tensors = {
        adapters.file_name(name): each.data if "lora_A" in name else 1e-4 * torch.randn_like(each)
        for name, each in trained.named_parameters()
        if adapters.is_of_adapter(name)
    }
    adapters.write_adapter(folder, tensors, config)
    engine.use_adapter(folder)
    (served,) = engine._engine.apply_model(lambda model: model.model.layers[0].mlp.down_proj)
    calls = []
    served.register_forward_hook(lambda _, given, made: calls.append((given[0], made[0].clone())))
    engine.add(Request("prompt", [1, *range(3, 40), *range(3, 40)], [1], 1.0))
    while engine.is_busy():
        engine.step()
    adapters.set_adapter(trained, tensors)
    inputs, outputs = (each.cpu() for each in calls[0])
    assert 0.8 < share_kept(trained.model.layers[0].mlp.down_proj, inputs, outputs) < 1.2


def check_settings_for_experts(folder):
    """Only a GPU runs an adapter on experts, but what vLLM would be told there is known here."""
    from vllm import EngineArgs

    from slurmrl.rollout.engines.vllm.engine import VllmEngine

    config, facts = CONFIG.with_values({"lora.rank": 32}), Facts("", 0, "bfloat16", [], None, 9, {})
    for family, is_unstacked in (("glm4_moe", True), ("gpt_oss", False), ("nemotron_h", False)):
        model = make_published(folder / family, family)
        stop = patch.object(EngineArgs, "create_engine_config", autospec=True, side_effect=EOFError)
        with stop as creation, suppress(EOFError):
            VllmEngine(model, config, facts, 0, 1 << 33, WorkerPlan(1 << 26))
        (arguments,) = creation.call_args.args
        assert arguments.enable_mixed_moe_lora_format == is_unstacked
        assert arguments.additional_config["expert_rank"] == 4
        assert "experts" in arguments.lora_target_modules


def check_adapter_finds_its_modules():
    """Mixtral's experts have another name in vLLM, and a factor without a module is refused."""
    from slurmrl.rollout.engines.vllm.lora import _add_all_or_fail

    served, trained = "model.layers.0.block_sparse_moe.experts", "model.layers.0.mlp.experts"
    manager = SimpleNamespace(modules={served: None})
    adapter = SimpleNamespace(loras={trained: "down", f"{trained}.base_layer": "up"})
    _add_all_or_fail(lambda *_: None, manager, adapter)
    assert adapter.loras == {served: "down", f"{served}.base_layer": "up"}
    adapter.loras["model.layers.1.mlp.experts"] = "down"
    with pytest.raises(Fatal, match=r"would ignore the adapter on model\.layers\.1"):
        _add_all_or_fail(lambda *_: None, manager, adapter)


if __name__ == "__main__":
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", **{} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"})
    root = Path(tempfile.mkdtemp(dir=sys.argv[1]))
    if sys.argv[2:] == ["adapter"]:
        check_settings_for_experts(root)
        check_adapter_finds_its_modules()
        check_small_adapter(root)
        print("vLLM passed", flush=True)
        os._exit(0)
    sliding = {"family": "mistral", "sliding_window": 16} if sys.argv[2:] == ["sliding"] else {}
    running = Bench(root / "running", make_engine=vllm_engine, **sliding)
    check_tokens_in_flight(running)
    if ON_GPU:
        kernel = sys.modules["vllm.v1.worker.gpu.sample.logprob"].compute_token_logprobs
        assert kernel.__module__ == "slurmrl.rollout.engines.vllm.logprobs"
    check_early_ends_and_penalties(running)  # its sequences all fit in the sliding window
    check_abort_and_sleep(running, level=1)
    check_abort_and_sleep(running, level=2)
    check_bursts(running)
    print("vLLM passed", flush=True)
    os._exit(0)

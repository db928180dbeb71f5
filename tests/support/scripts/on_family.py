"""One family's real learner, writer, follower and vLLM engine, in one process.

python on_family.py FOLDER FAMILY [GPUS OF THE ENGINE]
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))
import numpy as np
import torch
from published import make_published
from versions import Publisher

from slurmrl.config.schema import Config, Rollout, Trainer
from slurmrl.protocol.run.directory import Facts
from slurmrl.protocol.run.memory import WorkerPlan
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.rollout.engines.base import Request
from slurmrl.rollout.engines.table import ENGINES
from slurmrl.rollout.usage import Usage
from slurmrl.rollout.weights.delta_follower import DeltaFollower
from slurmrl.rollout.weights.replica import Replica
from slurmrl.runtime.device import gpu_bytes
from slurmrl.trainers.parallel import storage
from slurmrl.trainers.text.batching import Tree, TreeCompletion, make_micro_batches
from slurmrl.trainers.text.learner import TextLearner
from slurmrl.trainers.text.networks import Frozen

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
GROUP, NEW_TOKENS = (8, 48) if ON_GPU else (2, 12)
FP32_HEADS = ("gemma4", "qwen3_5")  # a soft cap, a hybrid, and two ways to nest a language model
RANDOM = np.random.default_rng(0)
# Every version gets the same prompts, so a stale cache would show. The last is longer than a block
# of the cache, which for these models' recurrent layers is up to 272 tokens.
PROMPTS = [RANDOM.integers(3, 200, length) for length in (2, 7, 30, 70, 300)]
# So high that even norms change, whose values are near 1 and have coarse steps.
LEARNING_RATE = 3e-3


class Pair:
    """A trainer and a sampler of one model, with the real versions between them."""

    def __init__(self, folder, model, config, gpus, longest):
        self.learner = TextLearner(config, model, "bfloat16", DEVICE)
        self.exact = Frozen(config, model, "float32", DEVICE)
        self.publisher, self.loads = Publisher(folder / "weights", DEVICE), 0
        facts = Facts("", 0, "bfloat16", [], None, longest, {})
        plan = WorkerPlan(1 << 29, sequences=48, tensor_parallel=gpus, sleeps=ON_GPU)
        del os.environ["RANK"]  # vLLM's children would take it for their own
        from slurmrl.rollout.engines.vllm.engine import VllmEngine

        self.engine = VllmEngine(model, config, facts, 0, gpu_bytes(DEVICE), plan)
        # Where vLLM runs transformers' own model, as for OLMo 3, it makes that class ask for this.
        for policy in (self.learner.networks.main, self.exact.policy):
            policy.family.decoder(policy.model).do_not_compile = True
        process = SimpleNamespace(
            run=SimpleNamespace(weights=folder / "weights"),
            scratch=folder,
            config=config,
            assignment=SimpleNamespace(poll_seconds=0),
            report=self._count_loads,
        )
        self.follower = DeltaFollower(process, self.engine, Usage())

    def publish(self):
        with patch("slurmrl.trainers.state.writer._MOST_CHANGED", 1):  # however dense a delta is
            self.publisher.publish(*(own for _, own in storage.weight_files(self.learner)))
        self.catch_up()

    def catch_up(self):
        while self.follower.held != (name := self.publisher.folders[-1].name):
            self.follower.approach(name)

    def begin(self, temperature=1.0):
        for index, prompt in enumerate(PROMPTS):
            self.engine.add(Request(index, prompt.tolist(), [*range(GROUP)], temperature))

    def finish(self):
        """Returns the trees, with random advantages, and the version that made each token."""
        made = {}
        while self.engine.is_busy():
            made.update(self.engine.step())
        trees = [
            Tree(
                prompt,
                [
                    TreeCompletion(np.array(c.token_ids), np.array(c.logprobs), RANDOM.normal())
                    for c in made[index]
                ],
            )
            for index, prompt in enumerate(PROMPTS)
        ]
        return trees, np.concatenate([c.versions for index in sorted(made) for c in made[index]])

    def sample(self, temperature=1.0):
        self.begin(temperature)
        return self.finish()[0]

    def train(self, trees):
        (batches,) = make_micro_batches(trees, 1, 4096, self.learner.packs)
        assert not self.learner.update(batches, len(sampled(trees)), LEARNING_RATE).skipped

    def logprobs(self, trees):
        rows = [row for tree in trees for row in self.learner.annotate([tree], ["proximal"])]
        return np.concatenate([row["proximal"] for row in rows])

    def _count_loads(self, is_loading=False):
        self.loads += is_loading


def sampled(trees):
    return np.concatenate([c.sampler_logprobs for tree in trees for c in tree.completions])


def distance(first, second):
    return float(np.abs(first - second).mean())


def check_ten_deltas(pair, family):
    pair.publish()
    trees = first = pair.sample()
    before = pair.logprobs(first)
    exact = torch.cat([pair.exact([tree]) for tree in first]).cpu().numpy()
    first_gap = distance(before, sampled(first))
    errors = distance(before, exact), distance(sampled(first), exact)
    print(
        f"{family}: the first gap is {first_gap:.4f}, and its median "
        f"{np.median(np.abs(before - sampled(first))):.4f}. Against float32 the trainer is off by "
        f"{errors[0]:.4f} and the sampler by {errors[1]:.4f}"
    )
    for _ in range(10):
        pair.train(trees)
        pair.publish()
        trees = pair.sample()
    last_gap = distance(pair.logprobs(trees), sampled(trees))
    moved = distance(pair.logprobs(first), before)
    print(f"{family}: after ten deltas the gap is {last_gap:.4f}, and log-probs moved {moved:.3f}")
    assert all(read_manifest(folder).base for folder in pair.publisher.folders[1:])
    assert pair.loads == 1, "a delta was not applied in place"
    assert errors[1] < 1.5 * errors[0], "the sampler computes something else than the trainer"
    assert last_gap < 1.5 * first_gap and moved > 10 * max(first_gap, last_gap)
    return last_gap


def check_tokens_in_flight(pair, gap):
    """Only the final norm changes, so caches and states stay valid, and each token is checked."""
    decoder = pair.learner.networks.main.family.decoder(pair.learner.model)
    norm = (getattr(decoder, "norm", None) or decoder.norm_f).weight.data
    old = norm.clone()
    pair.begin()
    for _ in range(NEW_TOKENS // 2):
        assert not pair.engine.step()
    norm.copy_(-1 - old)
    pair.publish()
    trees, versions = pair.finish()
    after = pair.logprobs(trees)
    norm.copy_(old)
    before = pair.logprobs(trees)
    assert set(versions) == {10, 11} and pair.loads == 1
    errors = np.abs(np.where(versions == 10, before, after) - sampled(trees))
    at_the_change = np.convolve(np.diff(versions) == 1, [1, 1]) > 0
    assert max(errors.mean(), errors[at_the_change].mean()) < 4 * gap < distance(before, after) / 4


def check_whole_load_and_sleep(pair):
    """Deltas leave the very bits that a whole load gives, and sleep loses none of them.

    This is what finds a stale tensor that is too small to show in the gap, such as Mamba's A."""
    pair.publish()  # a new version, so that each sample begins with an empty cache
    expected = sampled(pair.sample(temperature=0))

    def assert_the_same(after):
        pair.engine.set_version(after, 12)
        np.testing.assert_array_equal(sampled(pair.sample(temperature=0)), expected, after)

    pair.engine.on_replicas(Replica.load, pair.publisher.folders)
    assert_the_same("a whole load")
    for level in (1, 2):
        pair.engine._sleep_level = level
        if not pair.engine.sleep():
            pair.follower.forget()
        pair.engine.wake()
        pair.catch_up()
        assert_the_same(f"sleep at level {level}")


def head_dtypes(model):
    return {module.head_dtype for module in model.modules() if hasattr(module, "head_dtype")}


def start(folder, family, gpus=1, experts="sliced"):
    model = make_published(folder / "model", family)
    trainer = Trainer(dtype="bfloat16", compile=False, fp32_head=family in FP32_HEADS)
    rollout = Rollout(max_new_tokens=NEW_TOKENS, expert_parallel=experts == "whole")
    config = Config(trainer=trainer, rollout=rollout)
    return start_pair(folder, model, config, len(PROMPTS[-1]), gpus)


def start_pair(folder, model, config, longest, gpus=1):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(ENGINES["vllm"].environment({"TMPDIR": str(folder)}, 0, ON_GPU))
    backend = "nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, f"file://{folder}/meet", None, 1, 0)
    # vLLM would start one more interpreter just to look at the model's class.
    with patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()):
        return Pair(folder, model, config, gpus, longest)


def main(folder, family, gpus="1", experts="sliced"):
    started = time.monotonic()
    pair = start(Path(folder), family, int(gpus), experts)
    print(f"{family}: started in {time.monotonic() - started:.0f} s")
    gap = check_ten_deltas(pair, family)
    check_tokens_in_flight(pair, gap)
    if family in FP32_HEADS and gpus == "1":
        assert pair.engine._engine.apply_model(head_dtypes) == [{torch.float32}]
    check_whole_load_and_sleep(pair)
    print(f"{family} passed in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

"""From a batch of episodes to each method's gradient, against the loss written out plainly.

The learner runs the small flow policy without DeepSpeed, on one rank.
"""

from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slurmrl.config.load import load_text
from slurmrl.data.group import Failures
from slurmrl.data.robots.episodes import Decision, RobotEpisode, RobotGroup
from slurmrl.data.robots.rows import Frame
from slurmrl.models.robots import read_policy
from slurmrl.models.robots.loading import load_robot_policy
from slurmrl.models.robots.new import write_small_flow
from slurmrl.protocol.exchange.bulk import BulkFile, StoredArray
from slurmrl.protocol.exchange.outcomes import decode, encode
from slurmrl.trainers.metrics.sums import LossSums
from slurmrl.trainers.robots.imitation import EVALUATED_FRAMES, RobotRows
from slurmrl.trainers.robots.reinforcement import ReinforcedLearner
from slurmrl.trainers.robots.updates import plan_updates
from slurmrl.trainers.uniform import UniformKind

CONFIG = """
model: {path: %s}
data: {train: {tasks: [reach-v3], initial_states: 8}}
robot: {simulator: metaworld, micro_batch: 3}
"""
STATE, CAMERA = "observation.state", "observation.images.top"
CHUNK, ACTIONS, ONE_UPDATE = 4, 2, "algorithm.minibatches=1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shapes = {STATE: (3,), CAMERA: (40, 40, 3), "action": (ACTIONS,)}
    statistics = {key: {"mean": [0] * s[0], "std": [1] * s[0]} for key, s in shapes.items()}
    folder = tmp_path_factory.mktemp("policy")
    write_small_flow(folder, shapes, statistics, chunk_size=CHUNK, width=16, channels=2)
    return folder


class Rank:
    def __init__(self, model, *overrides, dtype=torch.float32):
        config, self.random = load_text(CONFIG % model, overrides), np.random.default_rng(0)
        with_value = config.algorithm.has_critic
        self.policy = load_robot_policy(read_policy(model), config, dtype, with_value=with_value)
        if with_value:
            torch.nn.init.normal_(self.policy.critic[-1].weight, std=0.2)
        self.learner = learner = ReinforcedLearner.__new__(ReinforcedLearner)
        vars(learner).update(config=config, device=torch.device("cpu"), model=self.policy)
        vars(learner).update(tick=lambda: None, engine=lambda compute: compute())
        learner._check_networks()
        ranks = SimpleNamespace(mesh=SimpleNamespace(data_shards=1), learner=learner)
        ranks.call_by_shard = lambda function, shards: [function(ranks, *s) for s in shards]
        self.kind = UniformKind(config, ranks, None)

    def observation(self):
        frame = self.random.integers(256, size=(40, 40, 3), dtype=np.uint8)
        return {STATE: self.random.normal(size=3).astype(np.float32), CAMERA: frame}

    def episode(self, steps, ending):
        """It ends in a `success`, a `failure` or a `timeout`."""
        decisions = []
        for start in range(0, steps, CHUNK):
            seen, seed = self.observation(), int(self.random.integers(2**31))
            acted = self.policy.act(self.policy.inputs([seen], [""]), [seed], [True])
            record = {name: rows[0] for name, rows in acted.record.items()}
            done = min(CHUNK, steps - start)
            reward = float(ending == "success" and start + done == steps)
            decisions.append(Decision(seen, record, acted.log_probs[0], done, reward, 0))
        last = self.observation() if ending == "timeout" else None
        return RobotEpisode(decisions, ending == "success", last)

    def score(self, decision, observation=None):
        """The executed actions' log-probs, and the value."""
        inputs = self.policy.inputs([observation or decision.observation], [""])
        logprobs, values = self.policy.score(
            inputs, {n: a[None] for n, a in decision.record.items()}
        )
        return logprobs[0, : decision.steps], values

    def plan(self, *groups):
        return plan_updates(self.kind, 1, [RobotGroup(0, [], "", group) for group in groups])

    def run(self, update):
        """Its loss, and its metrics."""
        losses, sums = zip(
            *(self.learner._loss(b, update.divisor) for b in update.shards[0]), strict=True
        )
        total = sum(sums[1:], sums[0]).to_floats()
        return sum(losses), {name: value / total.count for name, value in total.totals.items()}

    def assert_follows(self, update, loss):
        weights = list(self.policy.parameters())
        found, wanted = (
            torch.cat([g.flatten() for g in torch.autograd.grad(each, weights)])
            for each in (self.run(update)[0], loss)
        )
        assert wanted.norm() > 0 and (found - wanted).norm() < 1e-4 * wanted.norm()

    def move(self, by):
        self.policy.action_out.bias.data += by


@pytest.mark.parametrize("ratio", ["action", "chunk"])
def test_grpo_learns_from_the_executed_actions_of_groups_with_both_outcomes(model, ratio):
    rank = Rank(model, ONE_UPDATE, f"robot.ratio={ratio}")
    won, lost = rank.episode(5, "success"), rank.episode(10, "timeout")
    flat = [[rank.episode(6, ending) for _ in range(2)] for ending in ("success", "timeout")]
    (update,) = rank.plan(flat[0], [won, lost], flat[1])
    good, bad = (sum(rank.score(d)[0].sum() for d in each.decisions) for each in (won, lost))
    rank.assert_follows(update, 0.5**0.5 * (bad - good) / 5)


def test_a_batch_without_contrast_has_no_gradient(model):
    rank = Rank(model)
    (update,) = rank.plan([rank.episode(4, "timeout") for _ in range(2)])
    loss, metrics = rank.run(update)
    assert not any(g.any() for g in torch.autograd.grad(loss, [*rank.policy.parameters()]))
    assert not metrics


@pytest.mark.parametrize("bootstraps", [True, False])
def test_ppo_takes_a_chunk_as_a_step_and_bootstraps_only_a_timeout(model, bootstraps):
    own = "critic.gamma=0.9", "critic.lam=0.5", f"critic.bootstrap={str(bootstraps).lower()}"
    rank = Rank(model, "algorithm.name=ppo", ONE_UPDATE, *own)
    episodes = [rank.episode(7, ending) for ending in ("success", "timeout", "failure")]
    (update,) = rank.plan(*([each] for each in episodes))
    sums, values, estimates = [], [], []
    for episode in episodes:
        (first, v0), (second, v1) = map(rank.score, episode.decisions)
        v2 = 0
        if bootstraps and episode.truncated:
            v2 = rank.score(episode.decisions[0], episode.last_observation)[1]
        late = episode.success + 0.9 * v2 - v1
        estimates += [0.9 * v1 - v0 + 0.45 * late, late]
        sums, values = [*sums, first.sum(), second.sum()], [*values, v0, v1]
    estimates, values = torch.cat(estimates).detach(), torch.cat(values)
    errors = (values - (values.detach() + estimates)).square() / 2
    gains = (estimates - estimates.mean()) / estimates.std() * torch.stack(sums)
    rank.assert_follows(update, (errors - gains).mean())


@pytest.mark.parametrize("ratio", ["action", "chunk"])
def test_stale_actions_are_weighed_and_later_updates_are_clipped(model, ratio):
    rank = Rank(model, ONE_UPDATE, "algorithm.epochs=2", f"robot.ratio={ratio}")
    group = [rank.episode(11, "success"), rank.episode(14, "timeout")]
    signed = [(d, sign) for each, sign in zip(group, (1, -1), strict=True) for d in each.decisions]
    whole = torch.sum if ratio == "chunk" else torch.clone
    rank.move(0.7)
    update, _ = rank.plan(group)
    olds = [rank.score(decision)[0].detach() for decision, _ in signed]
    rank.move(0.3)
    loss, capped = 0, 0
    for (decision, sign), old in zip(signed, olds, strict=True):
        weights = whole(old - torch.tensor(decision.logprobs[: decision.steps])).exp()
        ratios = whole(rank.score(decision)[0] - old).exp()
        gains = torch.minimum(sign * ratios, sign * ratios.clamp(0.8, 1.28))
        loss, capped = loss - (weights.clamp(max=2) * gains).sum(), capped + (weights > 2).sum()
    assert 0 < rank.run(update)[1]["clipped_share"] < 1 and (capped or ratio == "chunk")
    rank.assert_follows(update, 0.5**0.5 * loss / 7)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_in_bfloat16_the_ratio_is_exactly_1_whatever_the_sampler_computed(model, method):
    rank, sampler = Rank(model, f"algorithm.name={method}", dtype=torch.bfloat16), Rank(model)
    updates = rank.plan([sampler.episode(30, "success"), sampler.episode(32, "timeout")])
    assert len(updates) == 4
    for metrics in (rank.run(update)[1] for update in updates):
        assert metrics["logprob_shift"] == 0 < metrics["logprob_gap"] < 0.05


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("algorithm.name=grpo", (8, 0.28, 4, 1.0)),
        ("algorithm.name=ppo trainer.prompts_per_step=2", (1, 0.2, 2, 0.99)),
        ("algorithm.name=ppo algorithm.baseline=batch", (1, 0.2, 4, 1.0)),
    ],
)
def test_the_defaults_follow_the_method_and_give_way_to_other_keys(model, options, wanted):
    config = load_text(CONFIG % model, options.split())
    keys = "rollout.group_size", "algorithm.clip_high", "algorithm.minibatches", "critic.gamma"
    assert tuple(map(config.value, keys)) == wanted


@pytest.mark.parametrize("frames", [5, 10 * EVALUATED_FRAMES])
def test_sft_evaluates_the_same_sample_of_all_held_out_frames_each_time(model, frames):
    ranks, seen = Rank(model).kind.ranks, []
    ranks.learner.measure = lambda batches: seen.extend(chain(*batches)) or LossSums()
    run = SimpleNamespace(data=None, facts=SimpleNamespace(rows={"eval": frames}))
    kind = RobotRows(ranks.learner.config, ranks, SimpleNamespace(run=run))
    rows = [SimpleNamespace(columns=Frame("", *divmod(n, 10))._asdict()) for n in range(frames)]
    for step in (0, 50):
        kind.evaluate(step, iter(rows))
    count = min(frames, EVALUATED_FRAMES)
    assert seen[:count] == seen[count:] and len({each.frame for each in seen}) == count
    assert len({each.frame.frame for each in seen}) == min(frames, 10)
    assert seen[-1].frame.episode >= 0.9 * (frames // 10)


def test_a_group_arrives_whole_and_its_frames_stay_on_disk(model, tmp_path):
    rank, bulk = Rank(model), BulkFile()
    endings = {5: "timeout", 45: "success", 4: "timeout"}
    sent = RobotGroup(7, ["reach"], "go", [rank.episode(*each) for each in endings.items()])
    outcome = sent.to_outcome(3, Failures())
    placed = replace(outcome, bulk={name: bulk.add(a) for name, a in outcome.bulk.items()})
    (path := tmp_path / "bulk").write_bytes(b"".join(bulk.pieces))
    (read,) = decode(encode([placed]), "block")
    read.bulk = {name: StoredArray(path, *place) for name, place in read.bulk.items()}
    arrived = RobotGroup.from_outcome(read)
    assert arrived.scores == sent.scores and arrived.instruction == "go"
    for ours, theirs in zip(arrived.episodes, sent.episodes, strict=True):
        assert isinstance(ours.decisions[0].observation[CAMERA], StoredArray)
        np.testing.assert_equal(loaded(ours), loaded(theirs))


def loaded(episode):
    seen = [each.observation for each in episode.decisions] + [episode.last_observation or {}]
    rest = [vars(replace(each, observation=None)) for each in episode.decisions]
    return [{key: np.asarray(array) for key, array in each.items()} for each in seen], rest

"""The planner and the objective against the plain formulas, with tables in place of networks."""

from types import SimpleNamespace

import numpy as np
import plain_losses
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slurmrl.config.errors import BadInput, Fatal
from slurmrl.config.load import load_config
from slurmrl.config.presets import PRESETS
from slurmrl.data.group import Group, Sample
from slurmrl.trainers.algorithms import losses
from slurmrl.trainers.algorithms.objective import make_objective
from slurmrl.trainers.algorithms.tokens import Tokens
from slurmrl.trainers.algorithms.updates import Planner
from slurmrl.trainers.text.batching import make_micro_batches
from slurmrl.trainers.text.head import read_logits

VOCABULARY = 6
OWN = """
def likelihood(tokens):
    return -tokens.logprobs

def unclipped(tokens):
    return -tokens.ratios * tokens.advantages

def summed(tokens):
    return tokens.logprobs.sum()

def centred(rewards, lengths):
    return [[r - sum(group) / len(group) for r in group] for group in rewards]

def one_group(rewards):
    return rewards[0]
"""
TEACHERS = "distill.teachers=[{path:_a/b,weight:_3},c/d]"
CASES = [
    *(f"name={name}" for name in list(PRESETS)[:9]),
    "name=gspo clip_low=0.2 clip_high=0.2",
    "epochs=2 dual_clip=1.5 scale=batch aggregation=prompt",
    "baseline=none scale=none mask_truncated=true correction=none",
    "name=cispo clip_low=0.3 clip_high=0.3 correction=band",
    "correction=sequence max_sequence_gap=0.2",
    "correction=m2po max_second_moment=0.1",
    "score_centering=3",
    "score_centering=2 correction=band",
    *(f"kl=0.3 kl_estimator=k{n} aggregation=sequence" for n in (1, 2, 3)),
    "entropy=0.2",
    "name=ppo critic.gamma=0.9 critic.lam=0.8 critic.clip=0.2",
    "name=ppo scale=none critic.length_alpha=0.5 critic.bootstrap=true",
    f"name=distill {TEACHERS} distill.weight=0.5",
    *(f"{TEACHERS} distill.loss=jsd distill.top_k=3 distill.beta={b}" for b in (0, 0.3, 1)),
    "extra_losses=[{fn:_'own.py:likelihood',weight:_0.5,samples:_positive,aggregation:_sequence}]",
]


@pytest.fixture(scope="module")
def configure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objective")
    (folder / "own.py").write_text(OWN)
    (folder / "c.yaml").write_text("{model: {path: a/b}, data: {train: a.csv}, rewards: [math]}")

    def make(case):
        words = [w.replace(":_", ": ").replace("own.py", f"{folder}/own.py") for w in case.split()]
        words = [
            w if "." in w.partition("=")[0] or w.startswith("rew") else f"algorithm.{w}"
            for w in words
        ]
        return load_config(folder / "c.yaml", ["rollout.max_new_tokens=4", *words])

    return make


def make_samples(rewards, config, seed):
    random = torch.Generator().manual_seed(seed)

    def make(reward):
        length = int(torch.randint(1, 5, (), generator=random))
        logits = torch.randn(length, VOCABULARY, generator=random).requires_grad_()

        def near():
            return (logits.detach() + torch.randn(logits.shape, generator=random) / 2).log_softmax(
                1
            )

        algorithm = config.algorithm
        has_moved = algorithm.updates > 1 or algorithm.correction == "m2po"
        return SimpleNamespace(
            ids=torch.randint(VOCABULARY, [length], generator=random).tolist(),
            reward=reward,
            truncated=length == 4,
            logits=logits,
            now=logits.log_softmax(1),
            proximal=near() if has_moved else logits.detach().log_softmax(1),
            sampler=near(),
            reference=near(),
            teachers=[near(), near()],
            values=torch.randn(length, generator=random).requires_grad_(),
            old_values=torch.randn(length + 1, generator=random).tolist(),
        )

    return [[make(reward) for reward in group] for group in rewards]


def our_loss(samples, config, budget=99, ranks=1):
    """The mean over the step's updates, which see the same tables."""
    flat = [sample for group in samples for sample in group]

    def chosen(table, sample):
        return table[range(len(sample.ids)), sample.ids].numpy()

    def as_sample(own):
        top = own.sampler.topk(config.algorithm.score_centering)
        extras = {"top_ids": top.indices.numpy(), "top_logprobs": top.values.numpy()}
        extras = extras if config.algorithm.score_centering else {}
        extras["which"] = next(place for place, each in enumerate(flat) if each is own)
        ids, logprobs = np.array(own.ids), chosen(own.sampler, own)
        return Sample(ids, logprobs, ids, "", own.truncated, own.reward, {}, extras=extras)

    def annotate(trees, names):
        for completion in (each for tree in trees for each in tree.completions):
            own, extras = flat[completion.extras["which"]], completion.extras
            for name in {"proximal", "reference"} & set(names):
                extras[name] = chosen(getattr(own, name), own)
            if "values" in names:
                extras["values"] = np.array(own.old_values)
            if "teacher" in names:
                extras["teacher"] = np.average([chosen(t, own) for t in own.teachers], 0, [3, 1])
            if "teacher" in names and config.distill.loss == "jsd":
                top = torch.stack(own.teachers, 1).topk(config.distill.top_k)
                extras |= {"teacher_ids": top.indices.numpy(), "teacher_top": top.values.numpy()}

    groups = [Group(0, np.ones(2), list(map(as_sample, group))) for group in samples]
    updates, objective, total = Planner(config, annotate).plan(groups, 1), make_objective(config), 0
    for update in updates:
        for batch in filter(
            None, (b for own in make_micro_batches(update.trees, ranks, budget, True) for b in own)
        ):
            tokens = Tokens(batch, torch.device("cpu"))
            own = [flat[each.extras["which"]] for tree in batch for each in tree.completions]
            logits, wanted = torch.cat([s.logits for s in own]), objective.wanted_ids(tokens)
            tokens.outputs = read_logits(logits, tokens.token_ids, 1, wanted, entropy=True)
            if config.algorithm.baseline == "critic":
                tokens.outputs["values"] = torch.cat([each.values for each in own])
            total = total + sum(objective(tokens)[0].values()) / update.divisor / len(updates)
    return total


def with_gradient(loss, samples):
    leaves = [leaf for group in samples for s in group for leaf in (s.logits, s.values)]
    loss = loss + sum(0 * leaf.sum() for leaf in leaves)
    gradients = torch.autograd.grad(loss, leaves, retain_graph=True)
    return torch.cat([loss.detach()[None], *map(torch.flatten, gradients)])


REWARDS = st.lists(st.lists(st.sampled_from([None, 0, 0.1, 1]), max_size=3), min_size=1, max_size=3)


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=12)
@given(REWARDS.filter(any), st.integers(0, 99), st.integers(1, 12), st.integers(1, 3))
@example([[0, 1, 0.1], [1, None, 0], [], [None], [0.1], [0.1] * 3], 0, 5, 2)
def test_value_and_gradient_are_the_formulas_however_the_batch_is_split(
    configure, case, rewards, seed, budget, ranks
):
    config = configure(case)
    updates = config.algorithm.updates
    config = config.with_values({"algorithm.epochs": updates, "algorithm.minibatches": 1})
    samples = make_samples(rewards, config, seed)
    ours = with_gradient(our_loss(samples, config, budget, ranks), samples)
    assert ours.isfinite().all() and (len(rewards) < 6 or ours[1:].any())
    expected = with_gradient(plain_losses.loss(samples, config), samples)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_minibatches_divide_the_prompts_anew_in_each_epoch(configure):
    def sample(reward):
        return Sample(np.ones(1), np.zeros(1), np.zeros(1), "", False, reward, {})

    groups = [Group(0, np.array([n]), [sample(0), sample(1)]) for n in range(7)]
    updates = Planner(configure("minibatches=3 epochs=2"), lambda *_: None).plan(groups, 1)
    prompts = [[int(tree.prompt_ids[0]) for tree in update.trees] for update in updates]
    assert [update.divisor for update in updates] == [6, 4, 4] * 2 and prompts[:3] != prompts[3:]
    for epoch in (prompts[:3], prompts[3:]):
        assert sorted(each for own in epoch for each in own) == list(range(7))


def test_centering_is_zero_on_policy_and_removes_the_drift_off_it(configure):
    algorithm, logits = configure("correction=none").algorithm, torch.randn(1, 6).requires_grad_()
    logprobs, sampler = logits.log_softmax(1), torch.randn(1, 6).log_softmax(1)

    def gradient(value):
        return torch.autograd.grad(value.sum(), logits, retain_graph=True)[0]

    on_policy = losses.centering(logprobs[:, :3], logprobs[:, :3].detach(), algorithm)
    assert gradient(on_policy).abs().max() < 1e-6
    drift = gradient(sampler.exp() * logprobs)
    assert gradient(losses.centering(logprobs[:, :5], sampler[:, :5], algorithm)) == pytest.approx(
        drift, abs=1e-5
    )


def test_a_users_advantage_and_loss_take_the_place_of_ours(configure):
    ours, own = configure("scale=none"), configure("advantage=own.py:centred loss=own.py:unclipped")
    samples = make_samples([[0, 1, 0.1], [1, 0]], ours, 0)
    torch.testing.assert_close(*(with_gradient(our_loss(samples, c), samples) for c in (ours, own)))
    with pytest.raises(Fatal, match="must give a value per token"):
        our_loss(samples, configure("loss=own.py:summed"))
    with pytest.raises(Fatal, match="must return a list for each group"):
        our_loss(samples, configure("advantage=own.py:one_group"))


def test_a_preset_only_sets_defaults(configure):
    algorithm = configure("clip_high=0.2 name=dapo trainer.prompts_per_step=2").algorithm
    assert (algorithm.clip_high, algorithm.replace_flat, algorithm.minibatches) == (0.2, True, 2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("name=distill", "distill needs distill.teachers"),
        ("name=sft kl=0.1", "algorithm.kl does nothing in sft"),
        ("name=dpo distill.teachers=a/b", "distill.teachers need rollouts"),
        ("beta=0.04", "are for dpo. A KL term is algorithm.kl"),
        ("critic.lam=0.9", "critic.lam does nothing without algorithm.baseline=critic"),
        ("distill.nodes=1", "distill.nodes does nothing without distill.teachers"),
        ("lora.alpha=8", "lora.alpha does nothing without lora.rank"),
        ("baseline=critic", "needs algorithm.scale=batch or none"),
        ("rollout.group_size=1", "rollout.group_size must be at least 2"),
        ("minibatches=99", "must not exceed trainer.prompts_per_step"),
        ("name=dapo score_centering=4", "score_centering needs one update per batch"),
        ("name=sapo dual_clip=3", "algorithm.dual_clip needs algorithm.loss=ppo or gspo"),
        ("dual_clip=1", "algorithm.dual_clip must be above 1"),
        ("loss=gsop", "Did you mean 'gspo'"),
        ("clip_low=2", "algorithm.clip_low must be from 0 to 1"),
        ("distill.teachers=a/b rewards=[] data.eval=a.csv", "data.eval needs rewards"),
    ],
)
def test_what_cannot_work_is_refused_by_name(configure, case, message):
    with pytest.raises(BadInput, match=message):
        configure(case)

"""What an engine records for replay, held against the trainer."""

from dataclasses import replace

import numpy as np
import torch

from slurmrl.data.group import EXPERTS, KEPT, Group, Sample
from slurmrl.protocol.exchange import outcomes
from slurmrl.rollout.engines.base import Request
from slurmrl.trainers.text.batching import completions_of, to_tree, without_replay

ON_GPU = torch.cuda.is_available()
TEMPERATURE = 0.8


def generate(engine, *requests):
    """Each request's completions as a tree, by way of the file that the trainer would read."""
    made = {}
    for key, request in enumerate(requests):
        engine.add(replace(request, key=key))
    while engine.is_busy():
        made.update(engine.step())
    trees = []
    for key, request in enumerate(requests):
        samples = [
            Sample(c.token_ids, c.logprobs, c.versions, "", False, 0.0, {}, extras=c.arrays())
            for c in made[key]
        ]
        group = Group(0, request.prompt_ids, samples, prompt_experts=made[key][0].prompt_experts)
        (received,) = outcomes.decode(outcomes.encode([group.to_outcome(0)]), "file")
        group = Group.from_outcome(received)
        trees.append(to_tree(group, group.samples, [1.0] * len(samples)))
    return trees


def request(prompt, samples=4, **options):
    return Request(None, [*map(int, prompt)], [*range(samples)], TEMPERATURE, **options)


@torch.no_grad()
def gaps(policy, trees):
    sampled = np.concatenate([c.sampler_logprobs for c in completions_of(trees)])
    return np.abs(policy(trees).cpu().numpy() - sampled)


def without_mask(trees):
    return [replace(t, completions=[replace(c, extras={}) for c in t.completions]) for t in trees]


@torch.no_grad()
def own_choices(policy, ids):
    """The experts that transformers' own pass chooses, by token and layer, in order of number."""
    chosen, routers = [], policy.family.routers(policy.model)
    hooks = [
        each.register_forward_hook(lambda *call: chosen.append(call[2][2])) for each in routers
    ]
    policy.plain_outputs(ids, 1)
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.cpu().numpy()


def share_as_trainer(policy, trees):
    """How often the recorded experts are the trainer's own, in the worst sequence and layer."""
    shares = []
    for tree in trees:
        for branch in tree.branches():
            recorded = np.concatenate([tree.prompt_experts, branch.experts])
            assert recorded.dtype == np.uint8
            own = own_choices(policy, np.append(tree.prompt_ids[:-1], branch.inputs))
            shares.append((np.sort(recorded) == own).all(2).mean(0).min())
    return min(shares)


def check_mask(engine, policy, tolerance):
    """The kept tokens are the nucleus, and the two roles' log-probs agree only with them."""
    for top_k, top_p in ((5, 1.0), (40, 0.3), (1000, 0.9)):
        greedy = replace(request([9, 8, 7], 1), temperature=0.0)
        asked = request(range(10, 30), top_k=top_k, top_p=top_p, top=7)
        tree, evaluated = generate(engine, asked, greedy)
        assert not evaluated.completions[0].extras
        kept = np.concatenate([c.extras[KEPT] for c in tree.completions])
        with torch.no_grad():
            logits = policy.logits([tree]).cpu() / TEMPERATURE
        top = logits.topk(min(top_k, logits.shape[1]))
        shares = top.values.softmax(1)
        is_kept = shares.cumsum(1) - shares < top_p
        expected = [set(ids[mask].tolist()) for ids, mask in zip(top.indices, is_kept, strict=True)]
        found = [set(row[row >= 0].tolist()) for row in kept]
        overlap = np.mean([len(a & b) / len(a | b) for a, b in zip(expected, found, strict=True)])
        gap, unmasked = gaps(policy, [tree]), gaps(policy, without_mask([tree])).mean()
        print(f"{top_k=} {top_p=}: {overlap=:.3f} gap={gap.mean():.4f} {unmasked=:.4f}", flush=True)
        assert kept.shape[1] <= top_k and np.isfinite(gap).all()
        assert overlap > 1 - 3 * tolerance and gap.mean() < min(tolerance, unmasked / 2)
        assert tree.completions[0].extras["top_ids"].shape[1] == 7


def check_experts(engine, policy, least_share):
    """Returns the gaps with and without replay. The longest prompt fills blocks of any cache."""
    random = np.random.default_rng(0)
    prompts = [random.integers(3, 200, length) for length in (1, 7, 70, 600 if ON_GPU else 20)]
    requests = [request(prompt, experts_from=0) for prompt in prompts]
    requests[1] = replace(requests[1], is_done=lambda ids: len(ids) == 30)
    trees = generate(engine, *requests)
    again = generate(engine, *requests)  # vLLM now has the prompts in its cache
    share = share_as_trainer(policy, trees + again)
    replayed, plain = gaps(policy, trees).mean(), gaps(policy, without_replay(trees)).mean()
    print(
        f"{share=:.3f}, the gap is {replayed:.4f} with replay and {plain:.4f} without", flush=True
    )
    assert share >= least_share

    # A later turn asks only for the positions that are new.
    earlier = np.append(prompts[-1], trees[-1].completions[0].token_ids)
    engine.add(request([*earlier, 5, 6, 7], 1, experts_from=len(earlier) - 1, max_tokens=20))
    while not (finished := engine.step()):
        pass
    ((_, (turn,)),) = finished
    recorded = np.concatenate([turn.prompt_experts, turn.arrays()[EXPERTS]])
    own = own_choices(policy, np.array([*earlier, 5, 6, 7, *turn.token_ids[:-1]]))
    assert (np.sort(recorded) == own[len(earlier) - 1 :]).all(2).mean() >= least_share
    return replayed, plain

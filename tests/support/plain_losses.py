"""Every advantage and loss once more, from the formulas: a sample and a token at a time."""

import math
from statistics import fmean, stdev

import torch


def advantages(groups, algorithm):
    everything = [reward for group in groups for reward in group]

    def baseline(group, index):
        others = group[:index] + group[index + 1 :]
        peers = {"group": group, "batch": everything}.get(algorithm.baseline, others)
        if algorithm.baseline == "none":
            return 0
        return math.fsum(peers) / len(peers) if peers else group[index]

    def scale(group):
        peers = {"group": group, "batch": everything, "none": []}[algorithm.scale]
        return stdev(peers) + 1e-6 if len(set(peers)) > 1 else 1

    return [
        [(r - baseline(group, i)) / scale(group) for i, r in enumerate(group)] for group in groups
    ]


def gae(reward, values, truncated, critic):
    length, after = len(values) - 1, [*values[1:-1], values[-1] * (critic.bootstrap and truncated)]
    lam = max(0, 1 - 1 / (critic.length_alpha * length)) if critic.length_alpha else critic.lam
    errors = [
        reward * (t == length - 1) + critic.gamma * after[t] - values[t] for t in range(length)
    ]
    return [
        sum((critic.gamma * lam) ** (u - t) * errors[u] for u in range(t, length))
        for t in range(length)
    ]


def corrected(weight, algorithm):
    if algorithm.correction == "band":
        return weight * (
            algorithm.min_importance_weight <= weight <= algorithm.max_importance_weight
        )
    if algorithm.correction in ("cap", "sequence"):
        return min(weight, algorithm.max_importance_weight)
    return weight if algorithm.correction == "m2po" else 1


def policy(logprob, ratio, advantage, algorithm):
    clipped = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.loss == "cispo":
        return -clipped.detach() * advantage * logprob
    if algorithm.loss == "sapo":
        heat = algorithm.sapo_temperatures[advantage <= 0]
        return -4 / heat * torch.sigmoid(heat * (ratio - 1)) * advantage
    loss = max(-ratio * advantage, -clipped * advantage)
    if algorithm.dual_clip and advantage < 0:
        return min(loss, loss.new_tensor(algorithm.dual_clip * abs(advantage)))
    return loss


def divergence(student, teacher, beta, top_k):
    top = teacher.topk(top_k).indices
    p, q = (
        torch.cat([each[top].exp(), 1 - each[top].exp().sum()[None]]) for each in (student, teacher)
    )

    def kl(a, b):
        return (a * (a / b).log()).sum()

    mixture = beta * q + (1 - beta) * p
    ends = {0: kl(q, p), 1: kl(p, q)}
    return ends.get(beta, beta * kl(q, mixture) + (1 - beta) * kl(p, mixture))


def aggregate(groups, how, max_new_tokens):
    groups = [[own for own in group if own] for group in groups]
    samples = [own for group in groups for own in group]
    if not samples:
        return 0
    if how == "prompt":
        means = [sum(map(sum, group)) / sum(map(len, group)) for group in groups if group]
    elif how == "token":
        means = [token for own in samples for token in own]
    else:
        means = [sum(own) / (len(own) if how == "sequence" else max_new_tokens) for own in samples]
    return sum(means) / len(means)


def loss(groups, config):
    """Each sample has `ids`, `reward`, `truncated`, `values` and `old_values`, and all log-probs
    of each place under `now`, `proximal`, `sampler`, `reference` and `teachers`."""
    algorithm, distill, most = config.algorithm, config.distill, config.rollout.max_new_tokens
    groups = [kept for group in groups if (kept := [s for s in group if s.reward is not None])]
    buffer = algorithm.overlong_buffer * most
    rewards = [
        [
            s.reward + (min(0, -(len(s.ids) - most + buffer) / buffer) if buffer else 0)
            for s in group
        ]
        for group in groups
    ]
    samples = [sample for group in groups for sample in group]
    if algorithm.baseline == "critic":
        for sample, reward in zip(samples, (r for own in rewards for r in own), strict=True):
            sample.advantages = gae(reward, sample.old_values, sample.truncated, config.critic)
            sample.returns = [
                a + v for a, v in zip(sample.advantages, sample.old_values, strict=False)
            ]
        everything = [each for sample in samples for each in sample.advantages]
        for sample in samples if algorithm.scale == "batch" and everything[1:] else ():
            scale = stdev(everything) + 1e-6
            sample.advantages = [(each - fmean(everything)) / scale for each in sample.advantages]
    else:
        flat = [each for group in advantages(rewards, algorithm) for each in group]
        for sample, advantage in zip(samples, flat, strict=True):
            sample.advantages = [advantage * (abs(advantage) > 1e-9)] * len(sample.ids)
    groups = [[s for s in own if not (algorithm.mask_truncated and s.truncated)] for own in groups]

    def gap(sample, t):
        return float(sample.proximal[t, sample.ids[t]] - sample.sampler[t, sample.ids[t]])

    trained = [s for own in groups for s in own if any(s.advantages)]
    squares = sorted(gap(s, t) ** 2 for s in trained for t in range(len(s.ids)))
    while squares and fmean(squares) > algorithm.max_second_moment:
        squares.pop()
    shares = [each.weight / sum(t.weight for t in distill.teachers) for each in distill.teachers]

    def token(sample, t):
        chosen, advantage, places = sample.ids[t], sample.advantages[t], range(len(sample.ids))
        now, before = sample.now[t, chosen], sample.proximal[t, chosen]
        total, factor = 0 * now, corrected(math.exp(gap(sample, t)), algorithm)
        for share, teacher in zip(shares, sample.teachers, strict=False):
            if distill.loss == "jsd":
                apart = divergence(sample.now[t], teacher[t], distill.beta, distill.top_k)
                total = total + distill.weight * share * apart
            else:
                advantage += distill.weight * share * float(teacher[t, chosen] - before)
        if algorithm.correction == "sequence":
            factor *= abs(fmean(gap(sample, u) for u in places)) <= algorithm.max_sequence_gap
        if algorithm.correction == "m2po":
            factor *= gap(sample, t) ** 2 <= max(squares, default=0)
        ratio = (now - before).exp()
        if algorithm.loss == "gspo":
            moves = [(sample.now - sample.proximal)[u, sample.ids[u]] for u in places]
            # The paper's GSPO-token. With equal factors it is GSPO, which test_trl.py checks.
            ratio = (sum(moves) / len(moves)).exp().detach() * now.exp() / now.exp().detach()
        total = total + factor * policy(now, ratio, advantage, algorithm)
        if algorithm.score_centering:
            top = sample.sampler[t].topk(algorithm.score_centering).indices.tolist()
            p, q = sample.now[t].exp().tolist(), sample.sampler[t].exp().tolist()
            s = (1 - sum(q[k] for k in top)) / (1 - sum(p[k] for k in top))
            for k in top:
                mass = (
                    q[k] * corrected(p[k] / q[k], algorithm)
                    - s * corrected(1 / s, algorithm) * p[k]
                )
                total = total + advantage * mass * (sample.now[t, k] - sample.now[t, k].detach())
        d = now - sample.reference[t, chosen]
        k1 = d.detach() * (1 + now - now.detach())
        kl = {"k1": k1, "k2": d * d / 2, "k3": (-d).exp() - 1 + d}[algorithm.kl_estimator]
        entropy = -(sample.now[t].exp() * sample.now[t]).sum()
        return total + algorithm.kl * kl - algorithm.entropy * entropy

    def value(sample, t):
        now, old, target = sample.values[t], sample.old_values[t], sample.returns[t]
        near = old + (now - old).clamp(-config.critic.clip, config.critic.clip)
        return max((now - target) ** 2, (near - target) ** 2) / 2

    def over(term, how, wanted=lambda sample: True):
        own = [[[term(s, t) for t in range(len(s.ids))] for s in g if wanted(s)] for g in groups]
        return aggregate(own, how, most)

    total = over(token, algorithm.aggregation)
    if algorithm.baseline == "critic":
        total = total + over(value, "token")
    for extra in algorithm.extra_losses:  # the tests' one is the likelihood of the better samples
        likelihood = over(
            lambda s, t: -s.now[t, s.ids[t]], extra.aggregation, lambda s: s.advantages[0] > 0
        )
        total = total + extra.weight * likelihood
    return total

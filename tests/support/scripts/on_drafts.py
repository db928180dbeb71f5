"""One family's MTP head in the real learner and in vLLM, with the real versions between them.

python on_drafts.py FOLDER FAMILY [plain|fp8|replay] [GPUS OF THE ENGINE]
"""

import itertools
import os
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))
import numpy as np
import torch
from on_family import GROUP, NEW_TOKENS, PROMPTS, distance, sampled, start_pair
from on_fp8 import publish_in_fp8
from published.heads import make_learnable
from replaying import generate

from slurmrl.config.schema import Config
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.rollout.engines.base import Request
from slurmrl.trainers.text.batching import without_replay

# A random model is nearly uniform at 1, and would accept most drafts of any head.
TEMPERATURE = 0.3
SETTINGS = {
    "trainer.dtype": "bfloat16",
    "trainer.compile": False,
    "trainer.lr_scales": {
        "*": 0.0
    },  # so the float32 copy stays the policy, and only the head gains
    "rollout.max_new_tokens": NEW_TOKENS,
    "rollout.temperature": TEMPERATURE,
    "model.images": False,
    "mtp.train": True,
    "mtp.lr_scale": 1.0,
    "mtp.max_sequences": GROUP * len(PROMPTS),
}
STEPS, ROUNDS = 20, 16


def acceptance(pair):
    counts = pair.engine.take_usage()
    return counts["accepted_tokens"] / counts["drafted_tokens"]


def gap(pair, trees):
    return distance(pair.logprobs(trees), sampled(trees))


def runner_of(pair):
    return pair.engine._engine.collective_rpc(lambda worker: worker.model_runner)[0]


@torch.no_grad()
def head_logprobs(pair, tree):
    """The trainer's head's whole distribution for each token, and whether it drafts that one."""
    networks, states = pair.learner.networks, []
    head = networks.main.family.decoder(networks.main.model).mtp
    with head.register_forward_hook(lambda module, inputs, output: states.append(output)):
        is_drafted_T = networks([tree], {})["is_drafted"] > 0
    hidden_TD = states[0][0, networks.main.places.everywhere_T - 1].float()
    logits_TV = hidden_TD @ networks.main.model.get_output_embeddings().weight.float().T
    return (logits_TV / TEMPERATURE).log_softmax(1), is_drafted_T


def check_acceptance_rises(pair, say):
    rates = []
    for _ in range(STEPS):
        trees = pair.sample(TEMPERATURE)
        rates.append(acceptance(pair))
        pair.train(trees)
        pair.publish()
    say("the acceptance goes", *(f"{rate:.2f}" for rate in rates[::3]), f"{rates[-1]:.2f}")
    assert all(read_manifest(folder).base for folder in pair.publisher.folders[1:])
    assert pair.loads == 1, "a delta was not applied in place"
    assert np.mean(rates[-3:]) > np.mean(rates[:3]) + 0.1


def check_heads_agree(pair, say):
    """Compares the logits from which vLLM took each step's first draft."""
    speculator, drafts = runner_of(pair).speculator, []
    propose = speculator.propose

    def watch(batch, *arguments, **options):
        tokens, rejected = propose(batch, *arguments, **options), arguments[5]
        computed = batch.seq_lens[: batch.num_reqs] - rejected
        logits = speculator.draft_logits[batch.idx_mapping, 0].float()
        drafts.extend(zip(map(int, batch.req_ids), computed.tolist(), logits, strict=True))
        return tokens

    with patch.object(speculator, "propose", watch):
        trees = pair.sample(TEMPERATURE)
    expected = [
        (len(tree.prompt_ids), rows)
        for tree in trees
        for rows in head_logprobs(pair, tree)[0].split([len(c.token_ids) for c in tree.completions])
    ]
    first, errors, of_others = min(number for number, _, _ in drafts), [], []
    for number, computed, logits in drafts:
        prompt, rows = expected[number - first]
        if 0 < (place := computed + 1 - prompt) < len(rows):
            found = (logits / TEMPERATURE).log_softmax(0)
            errors.append((found - rows[place]).std())
            of_others.append((found - rows[place - 1]).std())
    error, of_other = (torch.stack(each).median().item() for each in (errors, of_others))
    say(f"{len(errors)} drafts' logits are off by {error:.3f}, and the last place's {of_other:.3f}")
    assert error < of_other / 10


def z_score(feature_TV, policy_TV, tokens_T):
    """Standard normal if each token was drawn from its row of `policy_TV`."""
    mean_T = (policy_TV * feature_TV).sum(1)
    variance_T = (policy_TV * feature_TV.square()).sum(1) - mean_T.square()
    found_T = feature_TV.gather(1, tokens_T[:, None])[:, 0]
    return ((found_T - mean_T).sum() / variance_T.sum().sqrt()).item()


def check_distribution(pair, say):
    """A wrong rule of acceptance would favour, or shun, the tokens that the head overrates."""
    parts = []
    for _ in range(ROUNDS):
        for tree in pair.sample(TEMPERATURE):
            head_TV, is_drafted_T = head_logprobs(pair, tree)
            policy_TV = (pair.exact([tree], as_logits=True) / TEMPERATURE).softmax(1)
            tokens_T = pair.exact.policy.targets([tree])
            parts.append([each[is_drafted_T] for each in (policy_TV, head_TV.exp(), tokens_T)])
    policy_TV, head_TV, tokens_T = map(torch.cat, zip(*parts, strict=True))
    overrated_TV = (head_TV > policy_TV).float()
    unverified_T = torch.rand_like(policy_TV[:, 0]) < 0.05
    faulty_T = torch.where(unverified_T, head_TV.multinomial(1)[:, 0], tokens_T)
    towards_head, if_faulty = (z_score(overrated_TV, policy_TV, t) for t in (tokens_T, faulty_T))
    sharper = z_score(policy_TV.clamp(min=1e-9).log(), policy_TV, tokens_T)
    say(
        f"over {len(tokens_T)} tokens, with {acceptance(pair):.0%} of drafts accepted, z is "
        f"{towards_head:.2f} towards the head and {sharper:.2f} towards likelier tokens. "
        f"Had 5% come from the head unverified, it would be {if_faulty:.1f}"
    )
    assert max(abs(towards_head), abs(sharper)) < 4 < if_faulty - towards_head


def check_drafts_stop_and_resume(pair, say):
    """Each time that further sequences join, the drafts stop. No state may suffer from that."""
    engine, step = pair.engine, pair.engine.step
    parameters = sys.modules[engine.__module__].SamplingParams

    def gap_with_visitors(steps, tokens):
        """Before each of those steps, more sequences join, and stay for so many tokens."""
        numbers = itertools.count()

        def step_with_visitors():
            if next(numbers) in steps:
                engine.add(Request(-1, [5, 6], [0] * GROUP, TEMPERATURE, max_tokens=tokens))
            return step()

        # If sequences could end early, the batch would become small by itself.
        endless = patch(f"{engine.__module__}.SamplingParams", partial(parameters, ignore_eos=True))
        with patch.object(engine, "step", step_with_visitors), endless:
            return gap(pair, pair.sample(TEMPERATURE))

    engine.take_usage()
    plain, few = gap_with_visitors([0], NEW_TOKENS), engine.take_usage()["drafted_tokens"]
    steady, changing = gap_with_visitors([], 0), gap_with_visitors([4, 12, 20], 3)
    say(f"the gap is {plain:.4f} without drafts, {steady:.4f} with, and {changing:.4f} in turns")
    assert few < engine.take_usage()["drafted_tokens"] / 4  # the last few steps may have drafts
    assert max(steady, changing) < 1.3 * plain


def check_graphs(pair, say):
    """Every decoding step has a CUDA graph, with drafts or without."""
    manager, limit = runner_of(pair).cudagraph_manager, SETTINGS["mtp.max_sequences"]
    batches = [(n, 1) for n in range(1, 49)] + [(n, 3) for n in range(1, limit + 1)]
    modes = Counter(manager.dispatch(n, n * width, width, 0).cg_mode.name for n, width in batches)
    say(f"it has {len(manager.graphs)} graphs, and its batches run as {dict(modes)}")
    assert set(modes) == {"FULL"}


def check_sleep(pair, say):
    pair.engine.take_usage()
    pair.sample(TEMPERATURE)
    before, pair.engine._sleep_level = acceptance(pair), 2
    assert not pair.engine.sleep()
    pair.follower.forget()
    pair.engine.wake()
    pair.catch_up()
    pair.sample(TEMPERATURE)
    say(f"the acceptance is {before:.2f} before sleep, and {(after := acceptance(pair)):.2f} after")
    assert after > 0.8 * before


def check_fp8(pair, say):
    found = gap(pair, pair.sample(TEMPERATURE))
    say(f"the gap is {found:.4f}")
    assert found < 0.15 / TEMPERATURE


def check_replay(pair, say):
    """Every token of a step has its own experts and its own mask."""
    options = {"top_k": 8, "top_p": 0.9, "experts_from": 0}
    requests = [Request(0, ids.tolist(), [0] * GROUP, TEMPERATURE, **options) for ids in PROMPTS]
    trees = generate(pair.engine, *requests)
    replayed, unreplayed = gap(pair, trees), gap(pair, without_replay(trees))
    say(f"the gap is {replayed:.4f}, and {unreplayed:.4f} with the trainer's own experts")
    assert acceptance(pair) > 0.1 and replayed < min(unreplayed, 0.05)


VARIANTS = {
    "plain": ({}, [check_drafts_stop_and_resume, check_distribution, check_sleep]),
    "fp8": ({"rollout.fp8_weights": True, "rollout.fp8_cache": True}, [check_fp8]),
    "replay": ({"rollout.router_replay": True}, [check_replay]),
}
IN_THIS_PROCESS = [check_graphs, check_heads_agree]


def main(folder, family, variant="plain", gpus="1", run=lambda check, *given: check(*given)):
    def say(*words):
        print(f"{family} after {time.monotonic() - started:.0f} s:", *words, flush=True)

    started, (settings, checks) = time.monotonic(), VARIANTS[variant]
    model = make_learnable(Path(folder, "model"), family)
    config = Config().with_values(SETTINGS | settings)
    pair = start_pair(Path(folder), model, config, len(PROMPTS[-1]), int(gpus))
    if config.rollout.fp8_weights:
        pair.publish = partial(publish_in_fp8, pair)
    pair.publish()
    say("started")
    looks_inside = IN_THIS_PROCESS if variant != "fp8" and gpus == "1" else []
    for check in (*looks_inside, check_acceptance_rises, *checks):
        run(check, pair, say)
    say("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

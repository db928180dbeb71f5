"""Random batches, and their log-probs the plain way: one whole sequence at a time."""

import numpy as np
import torch

from slurmrl.trainers.batching import Completion, Tree


def make_trees(seed, count):
    generator = np.random.default_rng(seed)

    def tokens(most):
        return generator.integers(3, 41, generator.integers(1, most + 1))

    def completion():
        ids = tokens(14)
        return Completion(ids, generator.uniform(-5, -3, len(ids)), generator.normal())

    sizes = generator.integers(1, 4, count)
    return [Tree(tokens(9), [completion() for _ in range(size)]) for size in sizes]


def per_token(trees, name):
    completions = [each for tree in trees for each in tree.completions]
    values = [np.broadcast_to(getattr(each, name), len(each.token_ids)) for each in completions]
    return torch.from_numpy(np.concatenate(values)).float()


def plain_logprobs(model, trees, temperature):
    logprobs = []
    for tree in trees:
        for completion in tree.completions:
            ids = torch.tensor([[*tree.prompt_ids, *completion.token_ids]], device=model.device)
            scores = (model(ids).logits[0, :-1].float() / temperature).log_softmax(-1)
            logprobs.append(scores.gather(1, ids[0, 1:, None])[len(tree.prompt_ids) - 1 :, 0])
    return torch.cat(logprobs)

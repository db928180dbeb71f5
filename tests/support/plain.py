"""Random batches, and their log-probs the plain way: one whole sequence at a time."""

from unittest.mock import patch

import numpy as np
import torch

from slurmrl.trainers.algorithms.objective import make_objective
from slurmrl.trainers.parallel.learner import Learner
from slurmrl.trainers.text.batching import Completion, Tree, annotate, deal
from slurmrl.trainers.text.networks import Frozen, Trained


def make_trees(seed, count):
    generator = np.random.default_rng(seed)

    def tokens(most):
        return generator.integers(3, 41, generator.integers(1, most + 1))

    def completion():
        ids = tokens(14)
        return Completion(ids, generator.uniform(-5, -3, len(ids)), generator.normal())

    sizes = generator.integers(1, 4, count)
    return [Tree(tokens(9), [completion() for _ in range(size)]) for size in sizes]


class Solo:
    """The real networks, planner and objective in this process, with ranks taken in turn."""

    def __init__(self, config, model, dealing=(1, 999), packs=True):
        device, self.config = torch.device("cpu"), config
        with patch("slurmrl.trainers.text.policy.can_pack", lambda _: packs):
            torch.manual_seed(0)
            self.networks = Trained(config, model, "float32", {}, device)
            reference = Frozen(config, model, "float32", device)
        self.learner = learner = Learner.__new__(Learner)
        learner.config, learner.device, learner.tick = config, device, lambda: None
        learner.engine = learner.networks = self.networks
        learner.objective, learner._reference = make_objective(config), reference
        self.dealing = (*dealing, packs)
        for parameter in self.networks.parameters():  # away from the reference, and from zero
            parameter.data += torch.randn_like(parameter) / 100

    def annotate(self, trees, names):
        def run(dealt):
            return [[self.learner.annotate(batch, names) for batch in own] for own in dealt]

        annotate(trees, self.dealing, run)

    def loss(self, update):
        batches = [batch for own in deal(update.trees, *self.dealing) for batch in own if batch]
        return sum(self.learner._loss(batch, update.divisor)[0] for batch in batches)


def value_and_gradient(loss, parameters):
    gradients = torch.autograd.grad(loss, list(parameters), materialize_grads=True)
    return loss.item(), torch.cat([each.flatten() for each in gradients])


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


def share_kept(layer, inputs, outputs):
    """How much of its adapter's exact change a layer's `outputs` show, by least squares."""
    inputs, first, second = inputs.double(), layer.lora_A["default"], layer.lora_B["default"]
    change = inputs @ first.weight.double().T @ second.weight.double().T * layer.scaling["default"]
    without = (inputs @ layer.base_layer.weight.double().T).to(outputs.dtype)
    return (((outputs.double() - without.double()) * change).sum() / change.square().sum()).item()

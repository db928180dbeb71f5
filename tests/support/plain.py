"""Random batches, and their log-probs the plain way: one whole sequence at a time."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import published
import pytest
import torch

from slurmrl.config.schema import Config, Rollout, Trainer
from slurmrl.models.loading import load_model
from slurmrl.trainers.algorithms.objective import make_objective
from slurmrl.trainers.algorithms.updates import Update
from slurmrl.trainers.text.batching import Tree, TreeCompletion, make_micro_batches
from slurmrl.trainers.text.layers import attention
from slurmrl.trainers.text.learner import TextLearner
from slurmrl.trainers.text.networks import Frozen, Trained
from slurmrl.trainers.text.packing import pack
from slurmrl.trainers.text.policy import Policy
from slurmrl.trainers.text.rows import TextRows


def make_trees(seed, count):
    generator = np.random.default_rng(seed)

    def tokens(most):
        return generator.integers(3, 41, generator.integers(1, most + 1))

    def completion():
        ids = tokens(14)
        return TreeCompletion(ids, generator.uniform(-5, -3, len(ids)), generator.normal())

    sizes = generator.integers(1, 4, count)
    return [Tree(tokens(9), [completion() for _ in range(size)]) for size in sizes]


class Solo:
    """The real networks, planner and objective in this process, with ranks taken in turn."""

    def __init__(self, config, model, ranks=1, token_budget=999, packs=True):
        device, self.config = torch.device("cpu"), config
        with patch("slurmrl.models.families.base.PlainAttention.packs", packs):
            torch.manual_seed(0)
            self.networks = Trained(config, model, "float32", {}, device)
            reference = Frozen(config, model, "float32", device)
        self.learner = learner = TextLearner.__new__(TextLearner)
        learner.config, learner.device, learner.tick = config, device, lambda: None
        learner.engine = learner.networks = self.networks
        learner.objective, learner._reference = make_objective(config), reference
        learner.token_budget, learner.packs = token_budget, packs
        learner.tree_costs = self.networks.main.tree_costs
        self.mesh = SimpleNamespace(data_shards=ranks)
        self.kind = TextRows(config, self, None)
        self.annotate = self.kind.annotate
        for parameter in self.networks.parameters():  # away from the reference, and from zero
            parameter.data += torch.randn_like(parameter) / 100

    def call_by_shard(self, function, arguments):
        return [function(self, *shard) for shard in arguments]

    def plan_rows(self, rows):
        (update,) = self.kind.plan(1, self.kind.read(rows))
        return update

    def loss(self, update):
        shards, divisor, _ = self.kind.shard(update) if isinstance(update, Update) else update
        batches = [batch for shard in shards for batch in shard if batch]
        return sum(self.learner._loss(batch, divisor)[0] for batch in batches)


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


TEMPERATURE = 0.7
CPU = torch.device("cpu")


def make_pair(folder, family="llama", dtype="float32", device=CPU, **trainer):
    """The same weights as a policy, and as transformers runs them."""
    published.make_published(folder, family, quantization=None)
    config = Config(trainer=Trainer(**trainer), rollout=Rollout(temperature=TEMPERATURE))
    policy = Policy(load_model(folder, dtype, {}).to(device), config, device).train()
    options = {"dtype": "float32", "attn_implementation": "eager"}
    return policy, type(policy.model).from_pretrained(folder, **options).to(device)


def loss_of(logprobs, trees):
    sampler, advantages = (
        per_token(trees, name).to(logprobs.device) for name in ("sampler_logprobs", "advantage")
    )
    weights = (logprobs.detach() - sampler).exp().clamp(max=2)
    return -(weights * advantages * (logprobs - logprobs.detach()).exp()).sum()


def assert_same_loss_and_gradients(policy, plain, trees, budget=64, tolerance=1e-4):
    policy.zero_grad()
    plain.zero_grad()
    (batches,) = make_micro_batches(trees, 1, budget, policy.packs)
    loss = sum(loss_of(policy(batch), batch) for batch in batches)
    expected = loss_of(plain_logprobs(plain, trees, TEMPERATURE), trees)
    loss.backward()
    expected.backward()
    scale = per_token(trees, "advantage").abs().sum().item()
    assert loss.item() == pytest.approx(expected.item(), abs=tolerance * scale / 10)
    expected = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    floor, errors = torch.nn.utils.get_total_norm(expected.values()) / 100, {}
    own = dict(policy.model.named_parameters())
    for name, other in expected.items():
        error = (own[name].grad - other).norm() / max(other.norm(), floor)
        errors[name] = error.item()
    assert not (wrong := {n: e for n, e in errors.items() if not e < tolerance}), str(wrong)


def segments_of(trees, device):
    """Each tree is the length of a prompt, and then those of its completions."""

    def tree(prompt, *lengths):
        completions = [TreeCompletion(np.ones(n, int), np.zeros(n), 0.0) for n in lengths]
        return Tree(np.ones(prompt, int), completions)

    return pack([tree(*each) for each in trees], device, torch.bfloat16).segments


def errors_of_flash(segments, heads, key_heads, width, dtype, has_sinks=False):
    """The relative errors of the output and each input's gradient, against plain attention."""
    torch.manual_seed(0)
    tokens, places = sum(segments.queries.lengths), segments.key_places_K
    shapes = [(tokens, heads, width)] * 2 + [(tokens, key_heads, width)] * 2
    shapes += [(heads,)] if has_sinks else []
    upstream, *tensors = (torch.randn(s, device=places.device) for s in shapes)

    def results(attend, dtype):
        inputs = [tensor.bfloat16().to(dtype).requires_grad_() for tensor in tensors]
        layer = attention._Weighting(width**-0.5, None, None, inputs[3] if has_sinks else None)
        output = attend(inputs[0], inputs[1][places], inputs[2][places], segments, layer)
        return output, *torch.autograd.grad(output, inputs, upstream.to(dtype))

    found = results(attention._flash, dtype)
    pairs = zip(found, results(attention._one_by_one, torch.float32), strict=True)
    return [((one - other).norm() / other.norm()).item() for one, other in pairs]

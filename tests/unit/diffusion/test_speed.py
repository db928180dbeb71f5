"""What makes a diffusion run fast or small leaves its results as they were."""

from functools import partial

import numpy as np
import pytest
import torch
from tiny_diffusion import make_pipeline
from torch._dynamo.config import patch
from torch._dynamo.testing import CompileCounterWithBackend

from slurmrl.config.schema import Lora, Trainer
from slurmrl.models.diffusion import Canvas, read_pipeline
from slurmrl.models.diffusion.compiled import blocks_of
from slurmrl.models.diffusion.loaded import add_linear_adapter
from slurmrl.models.diffusion.policy import load_policy
from slurmrl.models.lora.initial import PREFIX
from slurmrl.models.lora.layers import adapter_layers, as_reference, factors
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.board import Board
from slurmrl.protocol.exchange.tickets import Outcome
from slurmrl.protocol.files import Damaged
from slurmrl.protocol.run.attempt import Attempt, AttemptRecord
from slurmrl.rollout.diffusion.merging import MergedAdapter
from slurmrl.rollout.engines.parking import Parked
from slurmrl.trainers.diffusion.networks import Denoiser


def test_a_merged_adapter_keeps_a_change_that_bfloat16_would_round_away():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512)).bfloat16()
    weight = model[0].weight.requires_grad_(False)
    first = weight.copy_(1 + torch.rand(512, 512) / 2).clone()  # where the steps are 2 ** -7
    merged = MergedAdapter(model, Lora(rank=1, alpha=2))

    def changed_by(size):
        factors = {"A": torch.ones(1, 512), "B": torch.full((512, 1), size / 2)}
        merged.use({f"{PREFIX}0.lora_{name}.weight": each for name, each in factors.items()})
        return weight.float() - first.float()

    change = changed_by(2**-10)
    assert change.mean() == pytest.approx(2**-10, rel=0.02) and change.max() == 2**-7
    assert not changed_by(0).any()
    assert torch.equal(changed_by(2**-10), change)


@pytest.fixture
def board(tmp_path):
    """Two blocks of two tickets are delivered, and each ticket's bulk is its number."""
    (attempt := Attempt(tmp_path, 1)).begin(AttemptRecord(1, "launch", 0))
    board = Board(attempt, 0, lambda ahead: 0, timeout=60, poll_seconds=0)
    board.serve(0, "weights", tickets=4, share=2)
    for block in attempt.pointer().blocks:
        bulk = {t: {"x": np.full((99, 99), t, np.float32)} for t in block.tickets}
        outcomes.publish(attempt, block, [Outcome(t, bulk=bulk[t]) for t in block.tickets])
    board.collect()
    return board


def test_bulk_stays_out_of_outcomes_and_on_disk_until_it_is_trained_on(board):
    folder = board.attempt.rollouts
    assert all(path.stat().st_size < 1000 for path in folder.glob("*.safetensors"))
    _, taken = board.take(4)
    for version, (trained, left) in enumerate([(0, 2), (1, 2), (3, 1)], 1):
        board.serve(version, "weights", 0, 2, trained)
        assert len(list(folder.iterdir())) == left
        for outcome in taken[trained:]:
            assert np.array_equal(outcome.bulk["x"], np.full((99, 99), outcome.ticket))
    board.serve(4, "weights", 0, 2, trained=4)
    assert not list(folder.iterdir())


@pytest.mark.parametrize("damage", [lambda content: content[:-1], lambda content: content[::-1]])
def test_damaged_bulk_is_never_trained_on(board, damage):
    stored = board.take(4)[1][-1].bulk["x"]
    stored.path.write_bytes(damage(stored.path.read_bytes()))
    with pytest.raises(Damaged):
        np.asarray(stored)


@pytest.mark.full
@pytest.mark.parametrize("name", ["sd3", "flux", "sana", "qwen_image", "wan", "cosmos"])
def test_blocks_compile_once_for_training_and_once_for_the_reference(tmp_path, name):
    family, cpu = read_pipeline(make_pipeline(tmp_path, name)), torch.device("cpu")
    lora = Lora(rank=2, targets=list(family.lora_targets))
    model = add_linear_adapter(load_policy(family, torch.float32, cpu), lora)
    for layer in adapter_layers(model):
        torch.nn.init.normal_(factors(layer)[1].weight)
    (prompt,) = family.encode_prompts(family.load_encoders(torch.float32), ["a cat"])
    points = torch.randn(5, *family.latent_shape(Canvas(32, 32)))

    def passes(size):
        field = partial(family.field(model, [prompt] * size), points[:size], torch.ones(size) / 2)
        with torch.no_grad(), as_reference(model):
            reference = field()
        trained = [each for each in model.parameters() if each.requires_grad]
        gradients = torch.autograd.grad((new := field()).sum(), trained, materialize_grads=True)
        return reference, new, gradients, field

    plain = passes(5)[:3]
    torch.compiler.reset()
    Denoiser(model, Trainer(activation_checkpointing=0.5), compiles=True)
    counter = CompileCounterWithBackend("aot_eager")
    with torch.compiler.set_stance(force_backend=counter), patch(suppress_errors=False):
        passes(3)
        graphs = counter.frame_count
        *compiled, field = passes(5)
        with torch.no_grad():
            assert torch.equal(field(), compiled[1])
    assert 0 < graphs == counter.frame_count <= 2 * len(blocks_of(model))
    torch.testing.assert_close(compiled, list(plain), rtol=1e-3, atol=1e-3)


def test_parked_weights_come_back_behind_their_old_views():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    views = model.state_dict()
    before = {name: tensor.clone() for name, tensor in views.items()}
    parked = Parked([model, model[0]])
    assert not any(view.untyped_storage().nbytes() for view in views.values())
    parked.restore()
    torch.testing.assert_close(dict(views), before, rtol=0, atol=0)
    assert views["0.weight"].data_ptr() == model[0].weight.data_ptr()

"""A device that reads only its share of a full version. on_shards.py has vLLM's own loaders."""

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from on_engine import Bench
from versions import Publisher

from slurmrl.protocol.files import Damaged
from slurmrl.rollout.weights.on_demand import OnDemand

STACK = torch.randn(4, 256, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
# What a loader does, and the share of the tensor that it needs.
USES = {
    "nothing": (lambda given: torch.zeros(1), 0),
    "an expert": (lambda given: given[2].clone(), 1 / 4),
    "rows of each expert": (lambda given: given[:, 64:96].float(), 1 / 8),
    "rows of each half": (lambda given: torch.cat([h[:, :32] for h in given.chunk(2, 1)]), 1 / 4),
    "transposed rows": (lambda given: given.mT[1, :, :128].contiguous(), 1 / 8),
    "columns": (lambda given: given[..., :64].clone(), 1),
    "bytes": (lambda given: given[3].view(torch.uint8).clone(), 1 / 4),
    "numpy": (lambda given: torch.tensor(given[0].view(torch.int16).numpy()), 1 / 4),
    "a change in place": (lambda given: (given[0].mul_(2), given[:2].clone())[1], 1 / 2),
}


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Publisher(tmp_path_factory.mktemp("weights")).publish({"stack": STACK})


def loaded(full, use):
    with OnDemand(full) as version:
        return use(dict(version.tensors())["stack"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("way", USES)
def test_a_loader_gets_what_it_uses_and_little_else_is_read(full, way, mode):
    use, share = USES[way]
    with mode():
        loaded(full, use)  # torch imports on first use
        before = psutil.Process().io_counters().read_chars
        found = loaded(full, use)
        read = psutil.Process().io_counters().read_chars - before
    assert torch.equal(found, use(STACK.clone()))
    assert read / STACK.nbytes == pytest.approx(share, abs=0.03)


@given(st.data())
def test_any_view_has_its_own_elements(full, data):
    shape = data.draw(st.sampled_from([(4, 256, 512), (1024, 2, 256), (2, 128, 2048)]))
    order = data.draw(st.permutations(range(3)))
    cuts = [data.draw(st.tuples(*[st.integers(0, n)] * 2, st.integers(1, 5))) for n in shape]

    def use(given):
        return given.view(shape)[tuple(slice(*cut) for cut in cuts)].permute(order).clone()

    assert torch.equal(loaded(full, use), use(STACK))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [(None, None, "hash of .* does not match"), (b"[64]", b"[65]", "another size")],
)
def test_a_parallel_worker_notices_damage_without_the_hashes(
    tmp_path, monkeypatch, old, new, cause
):
    bench = Bench(tmp_path, hidden_size=64)
    on_one = bench.engine.on_replicas
    monkeypatch.setattr(bench.engine, "on_replicas", lambda *call: on_one(*call) * 2)
    path = bench.process.run.weights / (name := bench.publish()) / "model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(whole.replace(old, new, 1) if old else whole[:-1] + b"!")
    with pytest.raises(Damaged, match=cause):
        bench.reach(name)
    path.write_bytes(whole)
    bench.reach(name)
    bench.assert_holds(name)

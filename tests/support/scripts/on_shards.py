"""Deltas on vLLM's own model of each family, as each rank of a tensor-parallel group holds it.

python on_shards.py FOLDER bfloat16|fp8 [FAMILY...]

A family that ends in `+ep` runs with expert parallelism.

One twin takes deltas where the other loads the result whole. Nothing is computed, so no rank needs
another, and no kernel or GPU is needed. With FP8, the second twin is in bfloat16 and loads what the
codes and scales stand for.
"""

import os
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from unittest.mock import MagicMock, patch

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

import psutil
import torch
from published import IN_VLLM, make_published
from published.layouts import read_tensors
from versions import Publisher, nudge
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from slurmrl.config.schema import Config
from slurmrl.models.families import read_family
from slurmrl.models.loading import load_outline
from slurmrl.models.tensors.fp8 import is_held_in_fp8, scale_name
from slurmrl.protocol.weights.deltas import expected_checksums
from slurmrl.protocol.weights.manifest import read_manifest
from slurmrl.protocol.weights.pieces import checksums
from slurmrl.protocol.weights.tensors import FP8
from slurmrl.rollout.engines.vllm.engine import _model_settings
from slurmrl.rollout.engines.vllm.extension import load_into
from slurmrl.rollout.engines.vllm.fp8_weights import QUANTIZATION, fp8_experts
from slurmrl.rollout.weights.replica import Replica
from slurmrl.trainers.state.quantizing import quantized

RANKS = {"qwen2": 4}  # which share its two key heads


def publish(folder, family, in_fp8):
    """Returns the folders of a full version and of two deltas, and the tensors of the last."""
    # As they are in the files, with what an engine must skip, such as towers and MTP heads.
    stored = read_tensors(
        make_published(folder / "model", family.removesuffix("+ep"), quantization=None)
    )
    tensors = {name: tensor.clone() for name, tensor in stored.items() if "audio" not in name}
    publisher = Publisher(folder / "weights")
    if not in_fp8:
        return [publisher.publish(nudge(tensors, 0.2)) for _ in range(3)], tensors
    text, version = read_family(folder / "model").text.config, {}
    matrices = [name for name in tensors if is_held_in_fp8(name, text)]
    for number, name in enumerate(matrices):  # so that a scale in another's place shows
        tensors[name] *= 2.0 ** (number % 5)
    for _ in range(3):
        for name in matrices[::7]:  # which outgrow their scales
            tensors[name] *= 4
        version = quantized(nudge(tensors, 0.2), version, text)
        with patch("slurmrl.trainers.state.writer._MOST_CHANGED", 1):
            publisher.publish(version)
    rounded = {name: version[name].bfloat16() * version[scale_name(name)] for name in matrices}
    return publisher.folders, tensors | rounded


def unquantized(model):
    """A model's tensors, with each FP8 parameter multiplied by its scales."""
    held = dict(chain(model.named_parameters(), model.named_buffers()))
    for name in [name for name, tensor in held.items() if tensor.dtype == FP8]:
        held[name] = (held[name].float() * held.pop(f"{name}_scale")).bfloat16()
    return held


@contextmanager
def any_experts():
    """vLLM would refuse Nemotron's ungated experts, for which it has no kernel on CPUs."""
    package, backend = "vllm.model_executor.layers.fused_moe", UnquantizedMoeBackend.TRITON
    choice = f"{package}.unquantized_fused_moe_method.select_unquantized_moe_backend"
    with (
        patch(f"{package}.config.current_platform"),
        patch(choice, return_value=(backend, None)),
        patch.object(fp8_experts, "select_fp8_moe_backend", return_value=(None, None)),
    ):
        yield


def build(config, tensors=None):
    """The model as a worker starts it, or, given tensors, as vLLM would load it from files."""
    config.compilation_config.static_forward_context.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        model = initialize_model(config)
        DummyModelLoader(config.load_config).load_weights(model, config.model_config)
        if tensors:
            model.load_weights((name, tensor.clone()) for name, tensor in tensors.items())
        for layer in filter(is_deferred_attention_layer, model.modules()):
            layer.process_weights_after_loading(torch.bfloat16)
    return model


def engine_config(folder, **more):
    return EngineArgs(
        str(folder / "model"),
        dtype="bfloat16",
        load_format="dummy",
        enforce_eager=True,
        block_size=32,
        additional_config={"stored_dtype": "bfloat16"},
        **_model_settings(folder / "model", Config(), has_vision=False, on_gpu=True),
        **more,
    ).create_engine_config()


def assert_read_own_experts(unused_by_rank, tensors):
    """Where the files store them apart. No rank needs those of an MTP head."""
    apart = {name for name in tensors if re.search(r"\.experts\.\d+\..*weight$", name)}
    apart -= frozenset.intersection(*unused_by_rank)
    assert {len(apart - each) for each in unused_by_rank} == {len(apart) // len(unused_by_rank)}


def check_shards(folder, versions, tensors, ranks, whole_experts, in_fp8=False):
    """Returns the largest share of the full version's bytes that a rank read."""
    options, reads = {"enable_expert_parallel": whole_experts}, []
    plain = engine_config(folder, **options)
    config = engine_config(folder, quantization=QUANTIZATION, **options) if in_fp8 else plain
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/meet", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
    load_outline(folder / "model", {})  # which an evaluation needs once vLLM has started
    sums, unused = [], []
    for rank in range(ranks):
        with ExitStack() as stack:
            group = patch.multiple(get_tp_group(), world_size=ranks, rank_in_group=rank, rank=rank)
            stack.enter_context(group)
            # Only an engine of a model with experts makes this group, which its layers look at.
            stack.enter_context(patch("vllm.distributed.parallel_state._EP", get_tp_group()))
            stack.enter_context(any_experts())
            patched, whole = build(config), build(plain, tensors)
            replica = Replica(partial(load_into, patched, config), torch.device("cpu"))
            before = psutil.Process().io_counters().read_chars
            replica.load_share(versions[0])
            reads.append(psutil.Process().io_counters().read_chars - before)
            for delta in versions[1:]:
                replica.stage(delta, None)
                own = replica.apply()
        if whole_experts:  # of the eight that each small mixture has
            stacks = [t for name, t in patched.named_parameters() if name.endswith("w2_weight")]
            assert {len(stack) for stack in stacks} == {8 // ranks}
        sums, unused = sums + own, [*unused, replica.unused()]
        torch.testing.assert_close(unquantized(patched), unquantized(whole), rtol=0, atol=0)
        memory = {tensor.untyped_storage().data_ptr() for tensor in patched.state_dict().values()}
        for piece in replica._placement.pieces:  # only vectors and biases are held twice
            is_copy = piece.matrix.untyped_storage().data_ptr() not in memory
            assert not is_copy or len(piece.matrix) == 1 or "bias" in piece.name, piece.name
    expected = expected_checksums(read_manifest(versions[-1]))
    used = expected.keys() - frozenset.intersection(*unused)
    assert checksums(sums) == {name: expected[name] for name in used}
    if whole_experts:
        assert_read_own_experts(unused, tensors)
    return max(reads) / read_manifest(versions[0]).size


def without_subprocesses():
    """vLLM would start one more interpreter just to look at each model's class."""
    return patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call())


def main(root, precision, *families):
    in_fp8 = precision == "fp8"
    # All before vLLM sees a config, since it replaces some of transformers' classes with its own.
    published = {name: publish(Path(root, name), name, in_fp8) for name in families or IN_VLLM}
    if not find_spec("torchvision"):  # some of vLLM's models import it, though only images need it
        sys.modules["torchvision.transforms.v2"] = MagicMock()
    for family, (versions, tensors) in published.items():
        print(family, flush=True)
        ranks, whole_experts = RANKS.get(family, 2), family.endswith("+ep")
        with without_subprocesses():
            check_shards(Path(root, family), versions, tensors, ranks, whole_experts, in_fp8)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)

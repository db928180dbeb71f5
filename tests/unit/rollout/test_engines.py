"""The table of engines, and the private parts of vLLM that rollout/engines/vllm relies on."""

import ast
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

import slurmrl.rollout
from slurmrl.config.schema import Rollout
from slurmrl.rollout.engines.table import ENGINES

# By the file, and by the class in it. vLLM's source is read and not imported, since some of these
# modules need a GPU.
PRIVATE_PARTS = {
    "v1/engine/llm_engine.py:LLMEngine": "engine_core input_processor get_supported_tasks",
    "v1/engine/input_processor.py:InputProcessor": "process_inputs",
    "v1/engine/core_client.py:InprocClient": "engine_core add_request abort_requests get_output",
    "v1/engine/core.py:EngineCore": "scheduler batch_queue model_executor",
    "v1/engine/__init__.py:EngineCoreRequest": "request_id external_req_id cache_salt",
    "v1/engine/__init__.py:EngineCoreOutput": "request_id new_token_ids new_logprobs finish_reason",
    "v1/outputs.py:LogprobsLists": "logprobs logprob_token_ids cu_num_generated_tokens",
    "v1/core/sched/scheduler.py:Scheduler": (
        "kv_cache_config make_spec_decoding_stats requests max_model_len num_lookahead_tokens "
        "_update_request_with_output"
    ),
    "v1/core/sched/output.py:SchedulerOutput": "make_empty scheduled_cached_reqs",
    "v1/core/sched/output.py:CachedRequestData": (
        "resumed_req_ids new_block_ids num_computed_tokens num_output_tokens"
    ),
    "v1/attention/backends/flash_attn.py": "_get_sliding_window_configs",
    "model_executor/models/registry.py": "_run_in_subprocess",
    "v1/executor/multiproc_executor.py:MultiprocExecutor": "is_failed",
    "v1/kv_cache_interface.py": "AttentionSpec",
    "v1/request.py:Request": (
        "num_computed_tokens num_in_flight_tokens num_output_placeholders is_prefill_chunk "
        "append_output_token_ids"
    ),
    "v1/worker/gpu_worker.py:Worker": "model_runner",
    "v1/worker/worker_base.py:WorkerBase": "vllm_config",
    "model_executor/layers/attention/__init__.py": "is_deferred_attention_layer",
    "v1/worker/gpu/sample/logprob.py": "compute_token_logprobs",
    "v1/worker/gpu/model_runner.py:GPUModelRunner": "rejection_sampler get_draft_model",
    "v1/worker/gpu/input_batch.py:InputBatch": "seq_lens_cpu_upper_bound expanded_local_pos",
    "v1/worker/gpu/cudagraph_utils.py:CudaGraphManager": (
        "_init_candidates _candidates _capture_descs decode_query_len max_num_reqs"
    ),
    "v1/worker/gpu/spec_decode/speculator.py:DraftModelSpeculator": "sample_draft",
    "v1/worker/gpu/spec_decode/autoregressive/speculator.py:AutoRegressiveSpeculator": (
        "_multi_step_decode _fused_multi_step_decode"
    ),
    "v1/worker/gpu/spec_decode/rejection_sampler.py:RejectionSampler": "_verify_in_chunks",
    "v1/attention/backends/mamba_attn.py:BaseMambaAttentionMetadataBuilder": (
        "build_for_cudagraph_capture num_spec_tokens"
    ),
    "multimodal/inputs.py": "MultiModalKwargsItems PlaceholderRange",
    "multimodal/processing/processor.py:BaseMultiModalProcessor": "_get_mm_fields_config",
    "renderers/base.py:BaseRenderer": "get_mm_processor",
    "config/scheduler.py:SchedulerConfig": "encoder_cache_size max_num_encoder_input_tokens",
    "model_executor/models/gemma4_mm.py": "mm_prefix_clamp_sliding_window",
    "v1/worker/gpu/attn_utils.py": "compute_mm_prefix_ranges",
    "lora/layers/base_linear.py:BaseLinearLayerWithLoRA": (
        "_apply_sync _apply_base_forward _apply_lora_to_output"
    ),
    "lora/layers/column_parallel_linear.py:ColumnParallelLinearWithLoRA": (
        "slice_lora_b is_merged_col_linear"
    ),
    "lora/layers/fused_moe.py:FusedMoEWithLoRA": "create_lora_weights _moe_kernel",
    "lora/layers/fused_moe.py:FusedMoE3DWithLoRA": "create_lora_weights",
    "lora/model_manager.py:LoRAModelManager": "_add_adapter modules get_dummy_lora_warmup_rank",
    "model_executor/layers/fused_moe/experts/lora_experts_mixin.py": "apply_w13_lora apply_w2_lora",
    "model_executor/layers/fused_moe/experts/triton_moe.py:TritonExperts": (
        "apply activation moe_sum"
    ),
    "model_executor/models/interfaces.py:SupportsLoRA": "is_3d_moe_weight is_non_gated_moe",
}


def defined_names(scope):
    """Its functions and classes, and what is assigned in it to a name or an attribute."""
    for node in ast.walk(scope):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


@pytest.mark.parametrize("place", PRIVATE_PARTS)
def test_a_private_part_of_vllm_has_not_moved(vllm, place):
    file, _, name = place.partition(":")
    scope = ast.parse((Path(find_spec("vllm").origin).parent / file).read_text())
    if name:
        (scope,) = (node for node in scope.body if getattr(node, "name", None) == name)
    assert set(PRIVATE_PARTS[place].split()) <= set(defined_names(scope))


def test_only_one_folder_imports_vllm():
    root = Path(slurmrl.rollout.__file__).parents[1]
    source = [path for init in root.glob("*/__init__.py") for path in init.parent.rglob("*.py")]
    imports = re.compile(r"""^\s*(from|import) vllm\b|import_module\(["']vllm""", re.M)
    folders = {path.parent for path in source if imports.search(path.read_text())}
    assert folders == {root / "rollout/engines/vllm"}


def test_the_config_allows_the_engines_of_the_table():
    of_text = ENGINES.keys() - {"diffusers", "robot"}  # the other kinds have one engine each
    assert set(get_args(get_type_hints(Rollout)["engine"])) == {"auto", *of_text}


def test_the_table_imports_nothing_heavy():
    code = "import sys, slurmrl.rollout.engines.table; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "transformers", "vllm", "pydantic"} & set(modules)

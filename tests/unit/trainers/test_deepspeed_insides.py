"""The private parts of DeepSpeed that trainers/parallel/zero.py relies on are where it expects.

Setting an attribute that has been renamed raises nothing, so a move would otherwise go unnoticed.
The source is read and not imported, which would take seconds.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import ROOT

DEEPSPEED = Path(find_spec("deepspeed").origin).parent
INSIDES = {
    "comm/torch.py": [r"ops\.__compatible_ops__\.get\("],
    "ops/op_builder/cpu/comm.py": [r'NAME = "deepspeed_shm_comm"'],
    "utils/groups.py": [
        r"if _WORLD_GROUP is None:",
        r"return _WORLD_GROUP",
        r"return _EXPERT_PARALLEL_GROUP\[group_name\]",
        r"return _EXPERT_DATA_PARALLEL_GROUP\[group_name\]",
        r"def _create_zero_param_parallel_group\(group_size\)",
        r"return _ZERO_PARAM_INTRA_PARALLEL_GROUP",
    ],
    "utils/tensor_fragment.py": [r"\._hp_mapping\.get_hp_fragment\(", r"\._z3_optimizer\."],
    "moe/utils.py": [r"not param\.allreduce"],
    "runtime/engine.py": [
        r"optimizer\.overlapping_partition_gradients_reduce_epilogue\(\)",
        r"\._parameters\._in_forward = True",
        r"self\._configure_optimizer\(",
        r"has_moe_layers=self\.has_moe_layers",
    ],
    "runtime/zero/stage_1_and_2.py": [
        r"self\.bit16_groups = ",
        r"if not self\._hp_optimizer_states_linked:",
        r"def _lazy_init_hp_params_optimizer_state\(self\)",
        r"def process_gradients\(self, \w+, \w+\)",
        r"self\.process_gradients\(",
        r"def overlapping_partition_gradients_reduce_epilogue\(self\)",
        r"\.to\(get_norm_dtype\(\)\)",
        r"self\.check_overflow\(partition_gradients=",
        r"or self\.check_grad_overflow\) and is_invalid_grad_norm\(",
        r"self\.unscale_and_clip_grads\(\[\w+\], scaled_global_grad_norm\)",
        r"self\._add_to_grad_partition_buffer\(output, \w+\)",
        r"def _use_compact_grad_partition_buffer\(self, group_idx\)",
        r"def _get_compact_grad_partition_buffer\(self, group_idx\)",
        r"def _get_compact_grad_partition_slice\(self, group_idx, partition_id, param_id, \w+\)",
        r"def setup_buckets\(self\)",
        r"self\._average_expert_grad_norms\(norm_groups\)",
        r"self\.expert_dp_process_group\[param\.group_name\]",
    ],
    "runtime/zero/stage3.py": [
        r"\.to\(get_norm_dtype\(\)\)",
        r"self\.unscale_and_clip_grads\(sub_group_id, scaled_global_grad_norm\)",
        r"def _get_fp32_opt_state_partition\(self, param, release_swap_buffers",
        r"def empty_partition_cache\(self\)",
        r'"ds_zero_placement_family"',
        r'families != \{"autoep_expert"\}',
        r'"ds_zero_partition_group_name"',
        r"leaf_module\.register_full_backward_hook\(",
    ],
    "runtime/zero/partition_parameters.py": [
        r"\.ds_id = ",
        r"\.ds_secondary_tensor = None",
        r"\.ds_zero_partition_rank = ",
        r"\.convert_to_zero_parameters = ",
        r'getattr\(param, "ds_zero_partition_process_group"',
        r"\.ds_shape = ",
        r"\.ds_tensor = ",
        r"\.ds_tensor\.ds_numel = ",
    ],
}


@pytest.mark.parametrize("file", INSIDES)
def test_no_private_part_has_moved(file):
    source = (DEEPSPEED / file).read_text()
    assert [pattern for pattern in INSIDES[file] if not re.search(pattern, source)] == []


def test_only_the_parallel_folder_and_the_loader_know_deepspeed():
    marks = re.compile(r"(import|from) deepspeed|HfDeepSpeedConfig|\bds_(id|shape|tensor|numel)\b")
    files = [file for init in ROOT.glob("*/__init__.py") for file in init.parent.rglob("*.py")]
    files.remove(ROOT / "models/loading.py")  # transformers shards a model as it loads it
    knowing = {file.parent.relative_to(ROOT) for file in files if marks.search(file.read_text())}
    assert knowing == {Path("trainers/parallel")}

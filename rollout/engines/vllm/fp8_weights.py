"""vLLM's layers for FP8 versions, whose matrices the trainer has quantized.

The products are vLLM's own: CUTLASS for linear layers and Triton for experts, with a scale for each
row of weights, and one for each token that is found on the fly. vLLM's methods for such checkpoints
replace their parameters after the first load. These keep them, so that a worker can load again and
take deltas in place.
"""

from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from vllm import _custom_ops as ops
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import (
    make_fp8_moe_kernel,
    make_fp8_moe_quant_config,
)
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as fp8_experts,
)
from vllm.model_executor.utils import set_weight_attrs

from ....models.tensors.fp8 import LARGEST_CODE, is_held_in_fp8
from ....protocol.weights.tensors import FP8

QUANTIZATION = "slurmrl_fp8"


@register_quantization_config(QUANTIZATION)
class Fp8Layers(QuantizationConfig):
    """Picks each layer's method as vLLM builds the model."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not isinstance(layer, LinearBase | RoutedExperts):
            return None
        is_fp8 = is_held_in_fp8(prefix, get_current_vllm_config().model_config.hf_text_config)
        if isinstance(layer, LinearBase):
            return Fp8Linear() if is_fp8 else UnquantizedLinearMethod()
        scheme = preset_name_to_scheme("FP8_DYNAMIC", [])
        quantizations = scheme.weights, scheme.input_activations
        return Fp8Experts(*quantizations, layer.moe_config) if is_fp8 else None

    def get_name(self) -> Any:
        return QUANTIZATION

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 89

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Fp8Layers":
        return cls()


@register_weight_loader_v2_supported_method
class Fp8Linear(LinearMethodBase):
    """The weight has the layout and the loader that it would have in bfloat16."""

    def create_weights(self, layer: Any, *sizes: Any, **settings: Any) -> None:
        UnquantizedLinearMethod().create_weights(layer, *sizes, **settings | {"params_dtype": FP8})
        scales = torch.ones(len(layer.weight), 1, dtype=torch.float32)
        layer.weight_scale = torch.nn.Parameter(scales, requires_grad=False)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        tokens = x.reshape(-1, x.shape[-1]).contiguous()
        if x.is_cuda:
            codes, scales = ops.scaled_fp8_quant(tokens, use_per_token_if_dynamic=True)
            product = ops.cutlass_scaled_mm(
                codes, layer.weight.T, scales, layer.weight_scale, x.dtype, bias
            )
        else:
            product = plain_product(tokens, layer.weight, layer.weight_scale, bias)
        return product.view(*x.shape[:-1], len(layer.weight))


def plain_product(
    tokens: torch.Tensor,
    weight: torch.Tensor,
    weight_scales: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    """What the kernels compute, in plain torch. On a CPU it is slower than bfloat16."""
    scales = tokens.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / LARGEST_CODE
    product = (tokens / scales).to(FP8).float() @ weight.float().T * scales * weight_scales.T
    return (product if bias is None else product + bias).to(tokens.dtype)


class Fp8Experts(fp8_experts.CompressedTensorsW8A8Fp8MoEMethod):
    """It also has biases, as gpt-oss's experts do."""

    def create_weights(self, layer: Any, **settings: Any) -> None:
        super().create_weights(layer, **settings)
        for name in ("w13", "w2") if self.moe.has_bias else ():
            shape = getattr(layer, f"{name}_weight").shape[:2]
            zeros = torch.zeros(shape, dtype=settings["params_dtype"])
            layer.register_parameter(f"{name}_bias", bias := torch.nn.Parameter(zeros, False))
            set_weight_attrs(bias, {"weight_loader": settings["weight_loader"]})

    def process_weights_after_loading(self, layer: Any) -> None:
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        self.moe_kernel = make_fp8_moe_kernel(
            self.moe_quant_config, self.moe, self.experts_cls, self.fp8_backend
        )

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return make_fp8_moe_quant_config(
            fp8_backend=self.fp8_backend,
            w1_scale=layer.w13_weight_scale,
            w2_scale=layer.w2_weight_scale,
            a1_scale=None,
            a2_scale=None,
            w1_bias=getattr(layer, "w13_bias", None),
            w2_bias=getattr(layer, "w2_bias", None),
            per_act_token_quant=True,
            per_out_ch_quant=True,
            gemm1_alpha=layer.swiglu_alpha,
            gemm1_beta=layer.swiglu_beta,
            swiglu_limit=layer.swiglu_limit,
        )

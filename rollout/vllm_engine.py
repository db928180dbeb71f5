"""Generation with vLLM, in this process. New weights are loaded in place."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.sampling_params import RequestOutputKind

from ..config.device import compute_dtype
from ..config.errors import Fatal
from ..config.schema import Config
from ..protocol.files import Damaged
from ..protocol.run import Facts
from ..protocol.tensors import read_tensors
from .engine import Completion, Request

_MAX_SEQUENCES = 512
_CPU_CACHE_BYTES = 1 << 29
_WORKING_BYTES = 3 << 30  # activations, CUDA graphs and the context


class WeightLoader:
    """vLLM mixes this into each of its workers: one per GPU under tensor parallelism."""

    model_runner: Any

    def load_version(self, folder: str) -> tuple[str, str] | None:
        """Problems come back as values, since an exception would end vLLM's worker."""
        model = self.model_runner.get_model()
        try:
            loaded = model.load_weights(read_tensors(Path(folder)))
        except Damaged as error:
            return "damaged", str(error)
        except OSError as error:
            return "unreadable", str(error)
        names = {name for name, _ in model.named_parameters()}
        missing = sorted(names - loaded) if loaded is not None else []
        return ("incomplete", f"vLLM did not load {missing} from {folder}") if missing else None


class VllmEngine:
    def __init__(
        self,
        model: Path,
        config: Config,
        facts: Facts,
        seed: int,
        gpu_bytes: int | None,
        share: float,
        sleeps: bool,
    ) -> None:
        dtype, parallel = compute_dtype(config, bool(gpu_bytes)), config.rollout.tensor_parallel
        if gpu_bytes is None:
            device: dict[str, Any] = {
                "enforce_eager": True,
                "block_size": 32,
                "kv_cache_memory_bytes": _CPU_CACHE_BYTES,
                "gpu_memory_utilization": 0.05,
            }
        else:
            # Sized here, because vLLM's own profiling would count a trainer on the same GPU.
            weights = facts.parameters * (4 if dtype == "float32" else 2) / parallel
            cache_bytes = int(share * gpu_bytes - weights - _WORKING_BYTES)
            if cache_bytes <= 0:
                raise Fatal(
                    f"the model does not fit in vLLM's {max(share, 0):.0%} of a GPU. Raise "
                    "rollout.tensor_parallel or rollout.gpu_memory. Under shared, "
                    "trainer.zero_stage=3 and trainer.offload_optimizer=true leave it more."
                )
            device = {
                "kv_cache_memory_bytes": cache_bytes,
                "gpu_memory_utilization": share,
                "enable_sleep_mode": sleeps,
                # CUDA graphs without torch.compile, which would cost minutes at every requeue.
                "compilation_config": {
                    "mode": 0,
                    "cudagraph_mode": "FULL_DECODE_ONLY",
                    "cudagraph_capture_sizes": [1, 4, 16, 32, 64, 128, 256, 384, _MAX_SEQUENCES],
                },
            }
        arguments = EngineArgs(
            model=str(model),
            dtype=dtype,
            seed=seed % 2**31,
            tensor_parallel_size=parallel,
            max_model_len=facts.longest_prompt + config.rollout.max_new_tokens,
            max_num_seqs=_MAX_SEQUENCES,
            skip_tokenizer_init=True,
            generation_config="vllm",  # or the model's own file would set sampling parameters
            logprobs_mode="processed_logprobs",
            disable_log_stats=True,
            worker_extension_cls=f"{__name__}.{WeightLoader.__name__}",
            **device,
        )
        self._engine = LLMEngine.from_engine_args(arguments)
        self._stops, self._max_new_tokens = facts.stop_token_ids, config.rollout.max_new_tokens
        self._frees_memory = sleeps and gpu_bytes is not None
        self._asleep = False
        self._ids = map(str, itertools.count())

    def load(self, weights: Path) -> None:
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False
        for problem in self._engine.collective_rpc("load_version", args=(str(weights),)):
            if problem:
                kind, message = problem
                raise {"damaged": Damaged, "unreadable": OSError, "incomplete": Fatal}[kind](
                    message
                )
        if not self._engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM kept a prefix cache that the old weights computed")

    def sleep(self) -> None:
        if self._frees_memory and not self._asleep:
            self._engine.sleep(level=2)
            self._asleep = True

    def generate(
        self, requests: list[Request], temperature: float, tick: Callable[[], None]
    ) -> list[list[Completion]]:
        # No seed per request: it slows sampling, and results would still depend on the batch.
        parameters = SamplingParams(
            temperature=temperature,
            max_tokens=self._max_new_tokens,
            stop_token_ids=self._stops,
            logprobs=0,
            flat_logprobs=True,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        groups = [[next(self._ids) for _ in request.seeds] for request in requests]
        for request, ids in zip(requests, groups, strict=True):
            for name in ids:
                self._engine.add_request(name, {"prompt_token_ids": request.prompt_ids}, parameters)
        done: dict[str, Completion] = {}
        try:
            while self._engine.has_unfinished_requests():
                tick()
                for output in self._engine.step():
                    done[output.request_id] = self._completion(output.outputs[0])
        except Exception:
            self._engine.abort_request([name for ids in groups for name in ids if name not in done])
            raise
        return [[done[name] for name in ids] for ids in groups]

    def _completion(self, output: Any) -> Completion:
        token_ids, logprobs = list(output.token_ids), list(output.logprobs.logprobs)
        if not token_ids or len(token_ids) != len(logprobs):
            raise RuntimeError(f"vLLM ended a request early: {output.finish_reason}")
        return Completion(token_ids, logprobs, truncated=token_ids[-1] not in self._stops)

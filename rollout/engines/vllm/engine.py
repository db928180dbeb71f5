"""Generation with vLLM, in this process.

Requests go straight to vLLM's core. Its front end would spend as long again on each token, on
text and objects that are of no use here, and could not say which weights made a token.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from ....config.buffers import PREFILL_TOKENS
from ....config.errors import Fatal
from ....config.schema import Config
from ....models.checks import longest_generated
from ....models.families import family_of
from ....models.tensors.headers import read_quantization
from ....models.trained_weights import trained_weights
from ....models.vision import vision_of_run
from ....protocol.exchange.meetings import WorkerNode
from ....protocol.run.directory import Facts
from ....protocol.run.memory import WorkerPlan
from ....runtime.device import compute_dtype
from ..base import Completion, Finished, Request, T
from . import images as vllm_images
from .bursts import decode_in_bursts
from .drafting import DraftCounter, add_drafter
from .extension import Raised, WorkerExtension, leave_signals_to_node_agent
from .fp8 import fp8_settings
from .fp8_cache import watch_cache_scales
from .loader import UNPACKED, adjust_config
from .lora import adapter_settings
from .replay import GroupRecorder, Replay, replay_settings

_CPU_CACHE_BYTES = 1 << 29
# The batch sizes for which CUDA graphs are recorded.
_GRAPH_SIZES = (1, 4, 8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, 1024, 128))
_KERNELS = {
    "moe_backend": "triton",  # others rearrange the weights once they are loaded
    # The trainer's kernel for DeltaNet. FlashInfer's would have to be compiled at every requeue.
    "gdn_prefill_backend": "triton",
    # As in the trainer. A recurrent state in bfloat16 would be rounded again at every token.
    "mamba_ssm_cache_dtype": "float32",
}


@dataclass
class _Pending:
    """A request, each of whose completions is a request of its own to vLLM."""

    request: Request
    completions: list[Completion]
    unfinished: set[str]
    recorder: GroupRecorder


class VllmEngine:
    """The `Engine` for GPUs. `gpu_bytes` is the size of one, or None on a CPU."""

    def __init__(
        self,
        model: Path,
        config: Config,
        facts: Facts,
        seed: int,
        gpu_bytes: int | None,
        plan: WorkerPlan,
        span: WorkerNode | None = None,
    ) -> None:
        self._capacity = plan.sequences
        self._vision = vision_of_run(config, model)
        self._dtype = compute_dtype(config, bool(gpu_bytes))
        settings = _settings(model, config, facts, seed, gpu_bytes, plan, span)
        self._engine = LLMEngine.from_vllm_config(settings, disable_log_stats=True)
        if self._vision:
            self._engine.collective_rpc(vllm_images.attend_both_ways_beyond_window)
        if config.rollout.fp8_cache:
            self._engine.collective_rpc(watch_cache_scales)
        if plan.tensor_parallel > 1:
            self._engine.collective_rpc(leave_signals_to_node_agent)
        self._core, self._replay = self._engine.engine_core, Replay(self._engine, config)
        self._drafts = DraftCounter(self._core.engine_core.scheduler)
        decode_in_bursts(self._core.engine_core)
        self._stops, self._max_new_tokens = facts.stop_token_ids, config.rollout.max_new_tokens
        self._frees_memory = plan.sleeps and gpu_bytes is not None
        # At level 1 vLLM keeps the weights in host memory, and at level 2 it discards them.
        self._sleep_level = 1 if plan.parks_weights else 2
        self._asleep = False
        self._adapter: LoRARequest | None = None
        self._ids = map(str, itertools.count())
        self._running: dict[str, Completion] = {}
        self._pending: dict[str, _Pending] = {}
        """Both are by the id of a request to vLLM."""
        self._newest = Completion([0])
        """The last to be added. While it has no token, vLLM has a queue."""
        self._weights, self._version = "", 0
        self._versions_in_flight: list[int] = []
        """The versions of the steps that were launched before the last change of weights."""

    def add(self, request: Request) -> None:
        # No seed per request: it slows sampling, and results would still depend on the batch.
        parameters = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_tokens or self._max_new_tokens,
            presence_penalty=request.penalties[0],
            frequency_penalty=request.penalties[1],
            stop_token_ids=self._stops,
            **self._replay.parameters(request),
            detokenize=False,
        )
        # The salt keeps a prompt from reusing what weights that are too old for it computed.
        prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
        if self._vision and min(request.prompt_ids) < 0:
            processor = self._engine.renderer.get_mm_processor()
            prompt = vllm_images.prompt_with_pictures(
                request, self._vision, processor, self._dtype, self._weights
            )
        template = self._engine.input_processor.process_inputs(
            "",
            prompt | {"cache_salt": request.cache_scope or self._weights},
            parameters,
            supported_tasks=self._engine.get_supported_tasks(),
            lora_request=self._adapter,
        )
        completions = {next(self._ids): Completion() for _ in request.seeds}
        group = list(completions.values())
        pending = _Pending(request, group, set(completions), self._replay.recorder(request, group))
        for name, completion in completions.items():
            self._running[name], self._pending[name], self._newest = completion, pending, completion
            if self._adapter:  # a request keeps its adapter to its end, and so has one version
                completion.versions.append(self._version)
            core_request = copy.copy(template)
            core_request.request_id = core_request.external_req_id = name
            self._core.add_request(core_request)

    def step(self) -> Finished:
        version = self._versions_in_flight.pop(0) if self._versions_in_flight else self._version
        finished: Finished = []
        for output in self._core.get_output().outputs:
            name = output.request_id
            if (completion := self._running.get(name)) is None:
                continue  # aborted
            pending = self._pending[name]
            has_ended = self._take(output, pending.request, completion, version)
            pending.recorder.add(output, completion, has_ended)
            if not has_ended:
                continue
            if output.finish_reason is None:
                self._core.abort_requests([name])
            del self._running[name], self._pending[name]
            if self._adapter:
                completion.versions *= len(completion.token_ids)
            pending.unfinished.remove(name)
            if not pending.unfinished:
                finished.append((pending.request.key, pending.completions))
        if not self._running:
            self._drain()
        return finished

    def has_room(self) -> bool:
        has_queue = self._running and not self._newest.token_ids
        return len(self._running) < self._capacity and not has_queue

    def is_busy(self) -> bool:
        return bool(self._running)

    def take_usage(self) -> dict[str, float]:
        return self._drafts.take()

    def cancel(self, key: Any) -> None:
        names = [name for name, pending in self._pending.items() if pending.request.key == key]
        self._core.abort_requests(names)
        for name in names:
            del self._running[name], self._pending[name]
        if not self._running:
            self._drain()
        else:
            self._newest = next(reversed(self._running.values()))

    def abort(self) -> None:
        self._core.abort_requests(list(self._running))
        self._running, self._pending = {}, {}
        self._drain()

    def on_replicas(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        results = self._engine.collective_rpc("call_replica", args=(method, arguments))
        for result in results:
            if isinstance(result, Raised):
                raise result.error
        return results

    def use_adapter(self, folder: Path) -> None:
        """Each gets a new name and id, since vLLM would take an old one from its cache."""
        number = self._adapter.lora_int_id + 1 if self._adapter else 1
        self._adapter = LoRARequest(str(number), number, str(folder), is_3d_lora_weight=True)
        self._engine.add_lora(self._adapter)

    def set_version(self, name: str, version: int) -> None:
        """vLLM launches a step ahead, so the steps in flight still have the old weights."""
        missing = self._steps_in_flight() - len(self._versions_in_flight)
        self._versions_in_flight += [self._version] * missing
        self._weights, self._version = name, version

    def sleep(self) -> bool:
        if self._frees_memory and not self._asleep:
            # No request is left to keep, but under router replay vLLM accepts no other mode.
            self._engine.sleep(self._sleep_level, mode="keep")
            self._asleep = True
        return not self._frees_memory or self._sleep_level == 1

    def wake(self) -> None:
        if self._asleep:
            self._engine.wake_up()
            self._asleep = False

    def _take(self, output: Any, request: Request, completion: Completion, version: int) -> bool:
        """Adds the tokens of a step or a burst, and returns whether the completion has ended."""
        token_ids, has_ended = output.new_token_ids, output.finish_reason is not None
        if not token_ids:
            raise RuntimeError(f"vLLM ended a request early: {output.finish_reason}")
        before = len(completion.token_ids)
        if request.is_done is None:
            completion.token_ids += token_ids
        else:
            for remaining, token_id in zip(reversed(range(len(token_ids))), token_ids, strict=True):
                completion.token_ids.append(token_id)
                if (remaining or not has_ended) and request.is_done(completion.token_ids):
                    has_ended = True
                    break
        count = len(completion.token_ids) - before
        completion.logprobs += output.new_logprobs.logprobs[:count, 0].tolist()
        if not self._adapter:
            completion.versions += [version] * count
        return has_ended

    def _steps_in_flight(self) -> int:
        return len(self._core.engine_core.batch_queue or ())

    def _drain(self) -> None:
        """Collects the steps that were launched ahead, which no request waits for any more."""
        while self._steps_in_flight():
            self._core.get_output()
        self._versions_in_flight = []


def assist(
    model: Path, config: Config, facts: Facts, gpu_bytes: int | None, span: WorkerNode
) -> Callable[[], bool]:
    """On a further node of a worker, vLLM runs only the processes that hold its GPUs."""
    seed, plan = span.meeting.seed, span.meeting.plan
    executor = MultiprocExecutor(_settings(model, config, facts, seed, gpu_bytes, plan, span))
    return lambda: not executor.is_failed


def _settings(
    model: Path,
    config: Config,
    facts: Facts,
    seed: int,
    gpu_bytes: int | None,
    plan: WorkerPlan,
    span: WorkerNode | None,
) -> Any:
    """Returns vLLM's `VllmConfig`."""
    length, has_vision = longest_generated(config, facts), bool(vision_of_run(config, model))
    prefill = PREFILL_TOKENS if has_vision else min(PREFILL_TOKENS, plan.sequences * length)
    arguments = EngineArgs(
        model=str(model),
        **replay_settings(config),
        **_weight_settings(model, config),
        dtype=compute_dtype(config, bool(gpu_bytes)),
        seed=seed % 2**31,
        tensor_parallel_size=plan.tensor_parallel,
        enable_expert_parallel=config.rollout.expert_parallel,
        **_span_settings(span),
        max_model_len=length,
        max_num_seqs=plan.sequences,
        max_num_batched_tokens=prefill,  # an image that attends both ways must fit
        **_model_settings(model, config, has_vision, bool(gpu_bytes)),
        generation_config="vllm",  # or the model's own file would set sampling parameters
        logprobs_mode="processed_logprobs",
        disable_log_stats=True,
        worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        additional_config={  # for the extension
            "stored_dtype": facts.stored_dtype,
            "expert_rank": config.lora.rank_of_experts,
        },
        **_device_settings(gpu_bytes, plan),
    )
    add_drafter(arguments, config.mtp)
    settings = arguments.create_engine_config()
    if has_vision:
        vllm_images.make_room(settings.scheduler_config, length)
    return settings


def _span_settings(span: WorkerNode | None) -> dict[str, Any]:
    if span is None:
        return {}
    address = {"master_addr": span.meeting.host, "master_port": span.meeting.port}
    nodes = {"nnodes": span.meeting.plan.nodes, "node_rank": span.node}
    return address | nodes | {"distributed_executor_backend": "mp"}


def _model_settings(model: Path, config: Config, has_vision: bool, on_gpu: bool) -> dict[str, Any]:
    family = family_of(AutoConfig.from_pretrained(model))
    if family.experts_per_token and not on_gpu:
        raise Fatal("on CPUs, vLLM cannot take experts' new weights. Use rollout.engine=auto.")
    # Prompts come as token ids, and images as pixels that are normalized already.
    settings: dict[str, Any] = {"skip_tokenizer_init": True, "mm_device_do_normalize": False}
    settings |= vllm_images.SETTINGS if has_vision else {"language_model_only": True}
    settings["hf_overrides"] = partial(adjust_config, fp32_head=config.trainer.fp32_head)
    if (has_vision or read_quantization(model)) and not trained_weights(
        config
    ).publishes_whole_model:
        settings["load_format"] = UNPACKED
    if on_gpu:
        settings |= _KERNELS
    return settings | fp8_settings(config, on_gpu)


def _weight_settings(model: Path, config: Config) -> dict[str, Any]:
    if trained_weights(config).publishes_whole_model:
        return {"load_format": "dummy"}  # the weights come as a version
    return adapter_settings(model, config)


def _device_settings(gpu_bytes: int | None, plan: WorkerPlan) -> dict[str, Any]:
    if gpu_bytes is None:
        return {
            "enforce_eager": True,
            "block_size": 32,
            "kv_cache_memory_bytes": _CPU_CACHE_BYTES,
            "gpu_memory_utilization": 0.05,
        }
    sizes = [*(size for size in _GRAPH_SIZES if size < plan.sequences), plan.sequences]
    return {
        # Sized by us, because vLLM's own profiling would count a trainer on the same GPU.
        "kv_cache_memory_bytes": plan.cache_bytes,
        # All that is left for this to do is vLLM's check that as much is free at its start.
        "gpu_memory_utilization": plan.cache_bytes / gpu_bytes,
        "enable_sleep_mode": plan.sleeps,
        # CUDA graphs without torch.compile, which would cost minutes at every requeue.
        "compilation_config": {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": sizes,
        },
    }

"""A job, trained by TRL's GRPOTrainer.

Its settings are `GRPOConfig`'s, `vllm` for vLLM's own, and `first_step_tokens` for a short warm-up.
TRL's AsyncGRPOTrainer is no contender: it sends weights by NCCL, which needs a GPU for each side.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
import varlen_attention  # noqa: F401
from datasets import Dataset
from peer import PeerJob, wait_for_turn
from transformers import AutoTokenizer, GenerationConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from slurmrl.rewards.math.answer import is_right
from slurmrl.runtime.user_code import load_function


class StepLog(TrainerCallback):
    def __init__(self, job: PeerJob) -> None:
        self._job, self._seconds, self._began = job, Counter(), 0.0

    def timed(self, metric: str, function: Callable) -> Callable:
        def call(*arguments, **options):
            began = time.monotonic()
            result = function(*arguments, **options)
            self._seconds[metric] += time.monotonic() - began
            return result

        return call

    def on_step_begin(self, *unused, **others) -> None:
        self._began = time.monotonic()

    def on_log(self, args, state, control, logs, **others) -> None:
        if "reward" in logs:
            rest = time.monotonic() - self._began - self._seconds.total()
            metrics = {"completion_length": logs["completions/mean_length"], **self._seconds}
            self._job.record(state.global_step, logs["reward"], update_seconds=rest, **metrics)
            self._seconds.clear()


def as_trl_reward(reference: str) -> Callable:
    """Our functions get a string prompt's completions as strings, whatever the chat template."""
    builtins = {"math": is_right, "exact": lambda text, answer: text.strip() == answer.strip()}
    function = builtins.get(reference) or load_function(reference)

    def reward(completions, completion_ids, answer=None, **columns):
        texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
        if ":" not in reference:  # the built-in ones take one completion at a time
            return [float(function(*pair)) for pair in zip(texts, map(str, answer), strict=True)]
        return function(completions=texts, answer=answer, completion_ids=completion_ids)

    reward.__name__ = reference.rpartition(":")[2]
    return reward


def gpu_settings(job: PeerJob) -> dict:
    stops = GenerationConfig.from_pretrained(job.model).eos_token_id
    return {
        "use_liger_kernel": True,
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_gpu_memory_utilization": 0.2,
        "vllm_max_model_length": job.max_new_tokens + 1024,
        "vllm_importance_sampling_correction": False,  # it would cost a second forward pass
        "generation_kwargs": {
            "stop_token_ids": stops if isinstance(stops, list) else [stops],
            "detokenize": False,  # TRL decodes each completion again, once it is whole
        },
    }


def main(job: PeerJob) -> None:
    wait_for_turn()
    on_gpu, rows = torch.cuda.is_available(), job.rows()
    tokenizer = AutoTokenizer.from_pretrained(job.model)
    for row in rows:
        text = row.pop(job.prompt_key)
        row["prompt"] = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    settings = (gpu_settings(job) if on_gpu else {"use_cpu": True}) | job.settings
    first_step_tokens = settings.pop("first_step_tokens", None)
    if for_vllm := settings.pop("vllm", None):
        vllm_generation.LLM = partial(vllm_generation.LLM, **for_vllm)
    samples = job.prompts_per_step * job.group_size
    arguments = GRPOConfig(
        job.folder,
        max_steps=job.steps,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        num_generations=job.group_size,
        max_completion_length=job.max_new_tokens,
        reward_weights=[weight for _, weight in job.rewards],
        gradient_accumulation_steps=samples // settings["per_device_train_batch_size"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=job.seed,
        **{"gradient_checkpointing": False} | settings,
    )
    trainer = GRPOTrainer(
        job.model,
        [as_trl_reward(reference) for reference, _ in job.rewards],
        arguments,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[log := StepLog(job)],
    )
    if arguments.use_vllm:
        engine = trainer.vllm_generation
        generate = log.timed("wait_seconds", engine.generate)

        def generate_step(**inputs):
            is_short = first_step_tokens and trainer.state.global_step == 0
            engine.max_completion_length = first_step_tokens if is_short else job.max_new_tokens
            return generate(**inputs)

        engine.generate = generate_step
        engine.sync_weights = log.timed("publish_seconds", engine.sync_weights)
    trainer.train()
    os._exit(0)


if __name__ == "__main__":
    main(PeerJob.from_command_line())

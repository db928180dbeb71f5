"""One of our configs, trained by TRL's GRPOTrainer. It logs a JSON line for each step.

python benchmarks/with_trl.py LOG SETTINGS_AS_JSON CONFIG [key=value ...]
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoTokenizer, GenerationConfig, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from slurmrl.config.load import load_config
from slurmrl.rewards.math.answer import is_right
from slurmrl.runtime.user_code import load_function


class Log(TrainerCallback):
    def __init__(self, path: str) -> None:
        self.path = path

    def on_log(self, args, state, control, logs, **others) -> None:
        if "reward" in logs:
            row = {"step": state.global_step, "time": time.time(), "reward": logs["reward"]}
            row["completion_length"] = logs["completions/mean_length"]
            with open(self.path, "a") as file:
                print(json.dumps(row), file=file)


def as_trl_reward(reference: str):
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


def main(log: str, settings: str, path: str, *overrides: str) -> None:
    config, on_gpu = load_config(Path(path), overrides), torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(config.model.path)
    rows = [json.loads(line) for line in Path(config.data.train[0].path).read_text().splitlines()]
    for row in rows:
        text = row.pop(config.data.prompt_key)
        row["prompt"] = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    own = json.loads(settings)
    samples = config.trainer.prompts_per_step * config.rollout.group_size
    if on_gpu:
        stops = GenerationConfig.from_pretrained(config.model.path).eos_token_id
        own = {
            "use_liger_kernel": True,
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.2,
            "vllm_max_model_length": 2304,
            "vllm_importance_sampling_correction": False,  # it would cost a second forward pass
            "generation_kwargs": {"stop_token_ids": stops if isinstance(stops, list) else [stops]},
        } | own
    arguments = GRPOConfig(
        tempfile.gettempdir(),
        max_steps=config.trainer.steps,
        learning_rate=config.trainer.lr,
        lr_scheduler_type="constant",
        num_generations=config.rollout.group_size,
        max_completion_length=config.rollout.max_new_tokens,
        reward_weights=[reward.weight for reward in config.rewards],
        gradient_accumulation_steps=samples // own["per_device_train_batch_size"],
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=config.seed,
        **own,
    )
    rewards = [as_trl_reward(reward.fn) for reward in config.rewards]
    GRPOTrainer(
        config.model.path,
        rewards,
        arguments,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[Log(log)],
    ).train()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The quickstart against a plain PyTorch loop on the same task: time, memory and accuracy.

python benchmarks/quickstart.py [--only slurmrl|plain] [key=value ...]
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from slurmrl.config.load import load_config

EXAMPLE = Path(__file__).parents[1] / "examples" / "quickstart"
DISPATCH_JOB = Path(sys.executable).with_name("dispatch_job")


def plain_loop(overrides: list[str]) -> None:
    """Synchronous GRPO in one process, with the example's settings and evaluations."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    config = load_config(EXAMPLE / "config.yaml", overrides)
    rewards = runpy.run_path(str(EXAMPLE / "rewards.py"))
    train, test = (
        [json.loads(line) for line in (EXAMPLE / name).read_text().splitlines()]
        for name in ("train.jsonl", "test.jsonl")
    )
    torch.manual_seed(config.seed)
    tokenizer = AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), config.trainer.lr, weight_decay=0, fused=True)
    prompts, group = config.trainer.prompts_per_step, config.rollout.group_size

    def generate(rows: list[dict], **sampling: object) -> tuple:
        chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=config.rollout.max_new_tokens, **sampling)
        new = ids[:, inputs["input_ids"].shape[1] :]
        scored = tokenizer.batch_decode(new, skip_special_tokens=True), [r["answer"] for r in rows]
        scores = [torch.tensor(rewards[name](*scored)) for name in ("accuracy", "brevity")]
        return inputs["attention_mask"], ids, new, scores

    for step in range(config.trainer.steps + 1):
        if step % config.eval.every_steps == 0 or step == config.trainer.steps:
            accuracy = generate(test, do_sample=False)[3][0].mean()
            print(f"evaluation of step {step}: accuracy {accuracy:.3f}", flush=True)
        if step == config.trainer.steps:
            break
        rows = [row for row in train[step * prompts :][:prompts] for _ in range(group)]
        prompt_mask, ids, new, scores = generate(rows, do_sample=True, top_k=0)
        reward = (sum(scores) / 2).view(prompts, group)
        advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-6)
        ended = (new == tokenizer.eos_token_id).long()
        mask = (ended.cumsum(1) - ended == 0).long()
        attention = torch.cat([prompt_mask, mask], 1)
        logits = model(ids, attention, logits_to_keep=new.shape[1] + 1).logits[:, :-1]
        logprobs = logits.log_softmax(-1).gather(2, new[..., None])[..., 0]
        (-(advantage.view(-1, 1) * logprobs * mask).sum() / mask.sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def measure(name: str, command: list) -> float:
    started, peak = time.monotonic(), 0
    process = psutil.Popen(command)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.2)
    if process.returncode:
        sys.exit(f"{name} failed")
    seconds = time.monotonic() - started
    print(f"== {name}: {seconds:.0f} s, {peak / 1e9:.1f} GB resident at most", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["slurmrl", "plain"])
    parser.add_argument("--as-plain-loop", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if options.as_plain_loop:
        return plain_loop(options.overrides)
    subprocess.run([sys.executable, EXAMPLE / "make_data.py"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "slurmrl": [DISPATCH_JOB, EXAMPLE / "config.yaml", f"run_dir={folder}/run"],
            "plain": [sys.executable, __file__, "--as-plain-loop"],
        }
        seconds = {
            name: measure(name, [*command, *options.overrides])
            for name, command in commands.items()
            if options.only in (None, name)
        }
    if len(seconds) == 2:
        print(f"== slurmrl takes {seconds['slurmrl'] / seconds['plain']:.2f} times as long")


if __name__ == "__main__":
    main()

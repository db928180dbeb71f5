"""The rate at which one vLLM worker generates long answers, in bfloat16 and in FP8.

python benchmarks/generation/fp8.py [--shape Qwen3-8B] [--modes bfloat16 both] [--whole]

A step's time is linear in the length of its sequences, so the mean over whole answers is the time
halfway. By default that is measured directly: the answers' first halves come as prompts, which
takes seconds. `--whole` generates every token, which takes minutes. The weights are random.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))
import synthetic
from contest import workspace
from synthetic import GROUP, PROMPT_TOKENS

from slurmrl.config.buffers import PREFILL_TOKENS
from slurmrl.config.schema import Config, Rollout

MODES = {
    "bfloat16": {},
    "weights": {"fp8_weights": True},
    "cache": {"fp8_cache": True},
    "both": {"fp8_weights": True, "fp8_cache": True},
}
STEPS, REPEATS = 48, 3
SLACK = 16  # the engine may hand over a burst of tokens at once


def start(options: argparse.Namespace, mode: str, folder: Path):
    """An engine whose cache holds all that the sequences will need."""
    import torch

    from slurmrl.protocol.run.directory import Facts
    from slurmrl.protocol.run.memory import WorkerPlan
    from slurmrl.rollout.engines.table import ENGINES, start_engine
    from slurmrl.rollout.weights.replica import Replica

    on_gpu = torch.cuda.is_available()
    os.environ.update(ENGINES["vllm"].environment({"TMPDIR": str(folder)}, 0, on_gpu))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_LOGGING_LEVEL="ERROR")
    (shape := synthetic.make_config(options.shape)).save_pretrained(folder)
    prompt, new = lengths(options)
    config = Config(rollout=Rollout(engine="vllm", max_new_tokens=new, **MODES[mode]))
    width = getattr(shape, "head_dim", shape.hidden_size // shape.num_attention_heads)
    token = 2 * shape.num_hidden_layers * shape.num_key_value_heads * width
    tokens = (options.sequences + 1) * (prompt + new + 32)
    cache = tokens * token * (1 if config.rollout.fp8_cache else 2)
    facts = Facts("", 0, "bfloat16", [], None, prompt, {})
    plan = WorkerPlan(cache, sequences=options.sequences)
    engine = start_engine(folder, config, facts, 0, on_gpu, plan)
    engine.on_replicas(Replica.forget)  # any first call brings in our kernel
    engine.set_version("random", 0)
    return engine


def lengths(options: argparse.Namespace) -> tuple[int, int]:
    """The tokens of a prompt, and the most that a sequence generates."""
    if options.whole:
        return PROMPT_TOKENS, options.tokens
    # The first sequences already generate while the others' prompts are read.
    reading = options.sequences * (PROMPT_TOKENS + options.tokens // 2) // (PREFILL_TOKENS // 2)
    new = reading + SLACK + (1 + REPEATS) * SLACK + REPEATS * STEPS
    return max(1, PROMPT_TOKENS + (options.tokens - new) // 2), new


def measure(engine, options: argparse.Namespace) -> list[float]:
    """Tokens a second, once for each repeat."""
    import torch

    from slurmrl.rollout.engines.base import Request

    made = 0

    def note(token_ids: list[int]) -> bool:
        nonlocal made
        made = len(token_ids)
        return False

    def add(prompts: int, group: int) -> None:
        """The last request reports its progress, which the others are never behind."""
        for left in reversed(range(prompts)):
            prompt = torch.randint(2000, [lengths(options)[0]]).tolist()
            engine.add(Request(left, prompt, [0] * group, 1.0, is_done=None if left else note))

    rates = []
    if options.whole:
        for _ in range(REPEATS):
            started, tokens = time.monotonic(), 0
            add(options.sequences // GROUP, GROUP)
            while engine.is_busy():
                tokens += sum(len(c.token_ids) for _, group in engine.step() for c in group)
            rates.append(tokens / (time.monotonic() - started))
        return rates
    add(options.sequences, 1)  # no two share a prompt, since no two answers are alike
    while made < SLACK:
        engine.step()
    for _ in range(REPEATS):
        started, before = time.monotonic(), made
        while made < before + STEPS:
            engine.step()
        rates.append(options.sequences * (made - before) / (time.monotonic() - started))
    engine.abort()
    return rates


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=synthetic.SHAPES, default="Qwen3-1.7B")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=[*MODES])
    parser.add_argument("--tokens", type=int, default=8192, help="the length of an answer")
    parser.add_argument("--sequences", type=int, default=64)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def main() -> None:
    options = parse(sys.argv[1:])
    if options.child:
        with workspace(None) as folder:
            rates = measure(start(options, options.modes[0], folder), options)
        print(f"{median(rates):.0f} {min(rates):.0f} {max(rates):.0f}", flush=True)
        os._exit(0)
    print(f"{options.shape}, {options.sequences} answers of {options.tokens} tokens at once")
    first = None
    for mode in options.modes:  # a process each, since vLLM does not give its memory back
        command = [sys.executable, __file__, *sys.argv[1:], "--child", "--modes", mode]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        rate, low, high = map(int, output.splitlines()[-1].split())
        first = first or rate
        print(f"{mode:9} {rate:7,} tokens a second ({low:,} to {high:,}), {rate / first:.2f} times")


if __name__ == "__main__":
    main()

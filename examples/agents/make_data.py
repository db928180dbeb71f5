"""Writes the examples' data beside this file."""

import json
import random
from pathlib import Path

from lockers import locker

from slurmrl.episodes.tools import tool_schema

NAMES = ["Ann", "Bo", "Cy", "Dee", "Eli", "Fay", "Gus", "Ida", "Jo", "Kim", "Lev", "Mia"]
DRINKS, SIZES = ["tea", "coffee", "juice", "cocoa"], ["small", "large"]


def question(rng: random.Random, numbers: range) -> dict:
    name, (old, new) = rng.choice(NAMES), rng.sample(numbers, 2)
    prompt = f"{name} has moved everything from locker {old} to locker {new}. What does {name} own?"
    return {"prompt": prompt, "answer": locker(new), "lockers": [old, new]}


def demonstration(rng: random.Random, row: dict) -> dict:
    """It shows the form of a call, and opens either locker. Which one is left to RL."""
    number = rng.choice(row["lockers"])
    call = {"type": "function", "function": {"name": "locker", "arguments": {"number": number}}}
    messages = [
        {"role": "user", "content": row["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": locker(number)},
        {"role": "assistant", "content": locker(number)},
    ]
    return {"messages": messages, "tools": [tool_schema(locker)]}


def main() -> None:
    rng = random.Random(0)
    train = [question(rng, range(10, 70)) for _ in range(1024)]
    waiter = "You are a waiter. Find out what the guest wants, and then say: Order: SIZE DRINK"
    files = {
        "train": train,
        "test": [question(rng, range(70, 100)) for _ in range(64)],
        "demonstrations": [demonstration(rng, row) for row in train],
        "orders": [{"prompt": waiter, "drink": d, "size": s} for d in DRINKS for s in SIZES],
        "lake": [
            {"prompt": "Reach G, avoiding each H. You are at []. Say left, down, right or up."}
        ],
    }
    for name, rows in files.items():
        text = "".join(json.dumps(row) + "\n" for row in rows)
        Path(__file__).with_name(f"{name}.jsonl").write_text(text)


if __name__ == "__main__":
    main()

"""Writes train.jsonl and test.jsonl beside this file. No question is in both."""

import json
import random
from pathlib import Path

NAMES = "Mia Paul Anna Omar Lena Ravi Zoe Ben Sara Ivan Nora Tom".split()  # noqa: SIM905


def main() -> None:
    generator, answers = random.Random(0), dict[str, str]()
    while len(answers) < 1064:
        names, ages = generator.sample(NAMES, 2), generator.sample(range(10, 100), 2)
        asked = generator.randrange(2)
        facts = f"{names[0]} is {ages[0]}. {names[1]} is {ages[1]}."
        answers[f"{facts} How old is {names[asked]}? Number only."] = str(ages[asked])
    lines = [json.dumps({"prompt": p, "answer": answer}) + "\n" for p, answer in answers.items()]
    Path(__file__).with_name("test.jsonl").write_text("".join(lines[:64]))
    Path(__file__).with_name("train.jsonl").write_text("".join(lines[64:]))


if __name__ == "__main__":
    main()

"""A reward takes a prompt's completions and the data's columns, each as a list."""

import re


def accuracy(completions: list[str], answer: list[str], **columns: list) -> list[float]:
    """1 if the reply's only number is the right one."""
    pairs = zip(completions, answer, strict=True)
    return [float(re.findall(r"\d+", reply) == [age]) for reply, age in pairs]


def brevity(completions: list[str], answer: list[str], **columns: list) -> list[float]:
    """For a right reply, the share of it that is the answer."""
    triples = zip(accuracy(completions, answer), completions, answer, strict=True)
    return [len(age) / len(reply) if right else 0.0 for right, reply, age in triples]

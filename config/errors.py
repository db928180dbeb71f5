"""Errors that are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class BadInput(Exception):
    """The user's config, data or command is wrong. Exit status 2."""


class Fatal(Exception):
    """The run cannot go on, and a restart would not help. Exit status 1."""


class RunFailed(Fatal):
    """A run, an evaluation or an export that the Python interface waited for has failed."""


class OutOfMemory(Exception):
    """A GPU ran out of memory. The run goes on with a leaner memory plan, if there is one."""


class WorkersNeedRoom(Exception):
    """The workers ran out of memory on GPUs that they share with the trainer, and only a leaner
    plan for the trainer can give them more."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence with the nearest of `choices`, or else with all of them."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}."

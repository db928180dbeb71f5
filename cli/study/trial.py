"""`try`: a few prompts or episodes in the foreground, with each turn and reward printed."""

import bdb
import logging
import signal
import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from ...config.errors import BadInput, Fatal
from ...config.load import load_config
from ...config.profiles import find_profiles
from ..options import Overrides, Profile

_LONGEST_ANSWER = 200


def try_config(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Overrides = None,
    prompts: Annotated[int, typer.Option(min=1, help="The first rows of each training set.")] = 3,
    samples: Annotated[int, typer.Option(min=1, help="Samples of each.")] = 2,
    url: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible server, in place of the model.")
    ] = None,
    url_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its model, if it has several.")
    ] = None,
    api_key_env: Annotated[
        str | None, typer.Option(metavar="VARIABLE", help="The variable that holds its key.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For images and videos. Default: try-samples."),
    ] = None,
    profile: Profile = None,
) -> None:
    """Run a few prompts or episodes here, in one process, where breakpoint() works."""
    if not url and (url_model or api_key_env):
        raise BadInput("--url-model and --api-key-env need --url")
    loaded = load_config(config, overrides or [], find_profiles(profile))
    from ...api.study import trial

    # Quitting the debugger should end the command, and not count as an error of the user's code.
    bdb.BdbQuit = KeyboardInterrupt  # type: ignore[assignment, misc]
    # In place of Python's own handler, asyncio would put one that cannot interrupt a tool.
    signal.signal(signal.SIGINT, lambda *details: signal.default_int_handler(*details))
    logging.getLogger("slurmrl").addHandler(logging.NullHandler())  # failures are printed in place
    where = trial.ModelUrl(url, url_model, api_key_env) if url else None
    results = trial.try_config(loaded, _Printer(), prompts, samples, where, output)
    rewards = [sample["reward"] for result in results for sample in result["samples"]]
    if scored := [reward for reward in rewards if reward is not None]:
        low, mean, high = min(scored), fmean(scored), max(scored)
        print(f"\n{len(scored)} of {len(rewards)} samples have a reward:", end=" ")
        print(f"mean {mean:.3g}, from {low:.3g} to {high:.3g}")
    if failed := sum(bool(result["errors"]) for result in results):
        raise Fatal(f"a reward or an environment failed on {failed} of {len(results)} prompts")


class _Printer:
    """A `TrialWatcher` for the terminal."""

    def __init__(self) -> None:
        self._first_prompt: str | None = None

    def begins(self, data_set: str, row: int, answer: Any) -> None:
        self._first_prompt, expected = None, "" if answer is None else f", answer {answer!r}"
        print(f"\n=== {data_set}, row {row}{expected[:_LONGEST_ANSWER]}", flush=True)

    def reads(self, sample: int | None, text: str, goes_on: bool) -> None:
        heading = "prompt" if sample is None else f"sample {sample + 1} reads"
        if not goes_on and text == self._first_prompt:
            print(f"--- {heading} the same prompt", flush=True)
        else:
            print(f"--- {heading}{' on' if goes_on else ''}\n{text}", flush=True)
        self._first_prompt = self._first_prompt or text

    def writes(self, sample: int, text: str, tokens: int) -> None:
        print(f"--- sample {sample + 1} writes {tokens:,} tokens\n{text}", flush=True)

    def scored(self, result: dict[str, Any]) -> None:
        print("--- rewards")
        for number, sample in enumerate(result["samples"], 1):
            print(f"sample {number}: {_verdict(sample)}", flush=True)
        for label, texts in (("warning", result["warnings"]), ("error", result["errors"])):
            for text in texts:
                print(f"{label}: {text}", file=sys.stderr, flush=True)


def _verdict(sample: dict[str, Any]) -> str:
    given = sample["rewards"] | sample.get("details", {})
    parts = {name: value for name, value in given.items() if value is not None}
    notes = [f"{name} {_figure(value)}" for name, value in parts.items()]
    total = "no reward" if sample["reward"] is None else _figure(sample["reward"])
    text = f"{total} ({', '.join(notes)})" if notes else total
    if any(turns := sample.get("turn_rewards", ())):
        text += f", by turn {' '.join(map(_figure, turns))}"
    if sample.get("mistakes"):
        text += f", mistakes {sample['mistakes']}"
    if "steps" in sample:
        text += (
            f", {'cut off' if sample.get('truncated') else 'ended'} after {sample['steps']} steps"
        )
    elif sample.get("truncated"):
        text += f", cut off by {sample.get('cut_by') or 'max_new_tokens'}"
    return ", ".join([text, *(f"in {path}" for path in sample.get("images", ()))])


def _figure(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, int | float) else repr(value)

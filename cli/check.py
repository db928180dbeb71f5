"""The command that finds mistakes before the queue does."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..api import check as checking
from ..config.errors import BadInput
from ..config.load import load_config
from ..config.profiles import find_profiles
from ..protocol.run.memory import gibibytes
from .flags import with_slurm_flags
from .options import Json, Overrides, Profile, to_json


@with_slurm_flags
def check(
    config: Annotated[Path, typer.Argument(help="A YAML file.")],
    overrides: Overrides = None,
    profile: Profile = None,
    as_json: Json = False,
    play: Annotated[bool, typer.Option(help="Play episodes here, with scripted replies.")] = True,
) -> None:
    """Try a config's data, model, rewards, environments and job, and create nothing."""
    profiles = find_profiles(profile)
    report = checking.check(load_config(config, overrides or [], profiles), play)
    report["profiles"] = list(map(str, profiles))
    for warning in report["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if as_json:
        print(to_json(report))
    else:
        for name, text in _lines(report).items():
            if text:
                print(f"{name:<12}" + text.replace("\n", "\n" + " " * 12))
        print(f"\nThe first prompt, as the model sees it:\n{report['first_prompt']}")
        for each in report["episodes"]:
            if each["split"] == "train" and each["first_prompt"] not in (
                None,
                report["first_prompt"],
            ):
                print(f"\nThe first prompt of {each['data_set']}:\n{each['first_prompt']}")
    if report["fits"] is False:
        raise BadInput(report["refusal"])


def _lines(report: dict[str, Any]) -> dict[str, str | None]:
    """The report in words, by heading. A heading without text is not printed."""
    return {
        "profile": ", ".join(report["profiles"]),
        "model": f"{report['parameters']:,} parameters",
        "data": "{rows:,} rows to train on, {eval_rows:,} to evaluate".format(**report),
        **{
            split: "\n".join(_data_set(d) for d in report["data_sets"] if d["split"] == split)
            for split in ("train", "eval")
        },
        "answers": "\n".join(map(_answer, report["first_answers"])),
        "episodes": "\n".join(map(_episode, report["episodes"])),
        "steps": "{steps:,}, at a learning rate of {lr:g}".format(**report),
        "completions": _completions(report),
        "samples": (own := report.get("diffusion")) and _denoising(own),
        "simulator": (own := report.get("robot")) and _playing(own),
        "evaluation": report["evaluation"] and _evaluation(**report["evaluation"]),
        "plan": "{backend}, {plan}".format(**report),
        **(_memory_lines(report["memory"], report["fits"]) if report["memory"] else {}),
        "disk": f"up to {_disk_size(report['peak_disk_bytes'])}",
        "queue": report["queue"],
    }


def _memory_lines(memory: dict[str, Any], fits: bool | None) -> dict[str, str | None]:
    if fits is None:
        verdict = (
            "unknown: set cluster.gpu_memory_gb, or the job plans once it sees its GPUs.\n"
            f"Below is the fastest plan. The leanest needs {gibibytes(memory['least_bytes'])} a GPU"
        )
    else:
        sizes = gibibytes(memory["peak_bytes"]), gibibytes(memory["gpu_bytes"])
        verdict = "{}: {} at the peak, on GPUs of {}".format("yes" if fits else "no", *sizes)
    lines: dict[str, str | None] = {"fits": verdict}
    for role in ("trainer", "rollout"):
        if needs := memory[role]:
            parts = needs["parts"] | {"in all": sum(needs["parts"].values())}
            rows = [f"  {name:<14}{gibibytes(size):>12}" for name, size in parts.items()]
            lines[role] = "\n".join([needs["description"], *rows])
    return lines | {"host memory": f"{gibibytes(memory['host_bytes'])} for each GPU"}


def _data_set(report: dict[str, Any]) -> str:
    words = {
        "held_out": "held out",
        "filtered": "dropped by the transform",
        "dropped": "dropped as too long",
        "cut": "cut",
        "out_of_bounds": "left out by their pass rates",
    }
    counts = "".join(f", {report[key]:,} {text}" for key, text in words.items() if report[key])
    tokens = "{median:,} in the median, 95% up to {p95:,}, at most {max:,}"
    tokens = tokens.format(**report["prompt_tokens"])
    if "max_new_tokens" in report:
        tokens += f"; completions up to {report['max_new_tokens']:,}"
    if "environment" in report:
        tokens += f"; {report['environment'] or 'no environment'}"
    tokens = f"; a prompt's tokens: {tokens}" if report["prompt_tokens"]["max"] else ""
    return f"{report['name']}: {report['rows']:,} rows{counts}{tokens}"


def _completions(report: dict[str, Any]) -> str | None:
    is_used = not all("max_new_tokens" in each for each in report["data_sets"])
    return f"up to {most:,} tokens" if (most := report["max_new_tokens"]) and is_used else None


def _denoising(own: dict[str, Any]) -> str:
    frames = f"{own['frames']} frames of " if own["frames"] > 1 else ""
    text = "{width} x {height}, in {steps} steps ({eval_steps} to evaluate), guidance {guidance:g}"
    text += "; {noisy_steps} steps add noise by {noise}" if own["noisy_steps"] else ""
    return frames + text.format(**own)


def _playing(own: dict[str, Any]) -> str:
    limit = f"; episodes of up to {own['max_steps']:,} steps" if own["max_steps"] else ""
    return f"{own['simulator']}, {own['simulators']} for each worker{limit}"


def _evaluation(samples: int, temperature: float, longest_sequence: int, rewards: list[str]) -> str:
    drawn = f"{samples} a prompt at temperature {temperature:g}" if temperature else "greedy"
    return f"{drawn}; up to {longest_sequence:,} tokens with the prompt; by {', '.join(rewards)}"


def _episode(report: dict[str, Any]) -> str:
    turns, skipped = report["turns"], report["tools_not_called"]
    parts = [f"{turns} scripted {'reply' if turns == 1 else 'replies'}"]
    if report["reward"] is not None:
        parts.append(f"reward {report['reward']:g}")
    if called := [name for name in report["tools"] if name not in skipped]:
        parts.append(f"called {', '.join(called)}")
    if skipped:
        parts.append(f"did not call {', '.join(skipped)}")
    return f"{report['data_set']}: {'; '.join(parts)}"


def _answer(report: dict[str, Any]) -> str:
    """A long answer is cut at the front, since a worked solution ends with the result."""
    given, read_as = " ".join(str(report["answer"]).split()), report["read_as"]
    given = given if len(given) <= 40 else f"...{given[-37:]}"
    return f'{report["data_set"]}: {report["reward"]} reads "{given}" as {read_as:.200}'


def _disk_size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"

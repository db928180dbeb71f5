"""An export's model card, and the record of its stages from which the card is written.

Both get published. So they are built from a list of what may be told: numbers, hashes, versions and
names on the hub, but no path, no text of the config or the data, and no name of a run or a host.
A run that begins from an export finds the record among its model's files, and adds its own stage.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_origin

import yaml

from ..config.errors import BadInput
from ..config.kinds import foreign_keys
from ..config.load import flatten
from ..config.schema import PIPELINE_INDEX, ROOT, Config
from ..config.schema.robot import SUCCESS
from ..protocol import files, provenance
from ..protocol.provenance import CARD, STAGES, Fields
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from ..protocol.weights.manifest import read_manifest
from .diffusion.stored import ADAPTER
from .files import PREPROCESSOR
from .lora.initial import SETTINGS

_LIBRARIES = (
    "torch", "transformers", "deepspeed", "vllm", "peft", "trl", "datasets", "tokenizers",
    "diffusers",
)  # fmt: skip
_SECTIONS = ("seed", "algorithm.", "trainer.", "rollout.", "lora.", "diffusion.", "robot.")
_CHOICES = {key.name for key in ROOT.walk() if get_origin(key.kind) is Literal}
_HEADLINE = ("seed", "algorithm.name", "trainer.lr", "trainer.prompts_per_step", "lora.rank")
_OF_ROLLOUTS = ("rollout.group_size", "rollout.max_new_tokens", "rollout.temperature")
_FORMS = {
    SETTINGS: ("peft", True),
    PIPELINE_INDEX: ("diffusers", False),
    ADAPTER: ("diffusers", True),
    PREPROCESSOR: ("lerobot", False),
}
"""By a file that only such an export has: the library that loads it, and if it is an adapter."""
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_HASHES = ("rows_hash", "sha256", "transform_sha256")


def write_card(run: Run, checkpoint: Path | None, folder: Path) -> None:
    """Describe the export in `folder`, which holds the weights of the checkpoint."""
    stages = write_stages(run, checkpoint, folder)
    found = (form for name, form in _FORMS.items() if files.exists(folder / name))
    files.write_atomic(folder / CARD, _card(stages, *next(found, ())).encode())


def write_stages(run: Run, checkpoint: Path | None, folder: Path) -> list[Fields]:
    stages = [*_earlier_stages(run), _stage(run, checkpoint)]
    files.write_atomic(folder / STAGES, json.dumps({"stages": stages}, indent=2).encode())
    return stages


def _earlier_stages(run: Run) -> list[Fields]:
    """The model may be a stranger's, so a record that cannot be shown is left out."""
    with suppress(files.Damaged, AttributeError, LookupError, TypeError, ValueError):
        stages = files.read_required(run.model / STAGES, lambda stages: stages)
        _card(stages)
        return stages
    return []


def _stage(run: Run, checkpoint: Path | None) -> Fields:
    state = read_manifest(checkpoint).state if checkpoint else {"step": 0}
    config, step = run.first_config(), state["step"]
    forks = [*takewhile(lambda each: each.relation == "fork", reversed(run.parents()))][::-1]
    return {
        "run": run.id,
        "step": step,
        "method": config.algorithm.name,
        "model": provenance.first_model(run),
        "began_with_adapter": bool(config.lora.path),
        "forked_from": [{"run": each.id, "step": each.step} for each in forks],
        "phases": list(_phases(run, state)),
    }


def _phases(run: Run, state: Fields) -> Iterator[Fields]:
    """Describe each stretch of the checkpoint's steps. Submissions that are alike share one, and
    those whose steps were rolled back have none."""
    history = [*state.get("start", {}).get("history", ()), [state.get("attempt", 0), state["step"]]]
    last_steps, reached = dict[int, int](), 0
    for attempt, last in history:
        number = 0  # for steps whose submission is not known
        with suppress(files.Damaged):
            if attempt and (record := run.attempt(attempt).record()):
                number = record.submission
        if last > reached:
            last_steps[number] = reached = last
    phases: list[tuple[int, int, Fields]] = []
    for number, last in sorted(last_steps.items(), key=lambda item: item[1]):
        first, told = phases[-1][1] + 1 if phases else 1, Fields()
        with suppress(files.Damaged, BadInput):
            told = _public(run, run.submission(number)) if number else {}
        if phases and phases[-1][2] == told:
            first = phases.pop()[0]
        phases.append((first, last, told))
    return ({"steps": [first, last], **told} for first, last, told in phases)


def _public(run: Run, submission: Submission) -> Fields:
    config, record = submission.config, provenance.submitted(submission)
    frozen = provenance.submitted(run.submission(record.get("code_from", submission.number)))
    revisions, first = record.get("revisions", {}), provenance.first_model(run)["name"]
    environments = [
        {"python": each["python"]} | {n: v for n, v in each["packages"].items() if n in _LIBRARIES}
        for each in provenance.environments(submission)
    ]
    data = [
        {name: each[name] for name in ("split", "rows", "held_out", *_HASHES)}
        | {"hub": each["path"] if _HUB_NAME.fullmatch(each["path"] or "") else None}
        for each in record.get("data", ())
    ]
    return {
        "slurmrl": record.get("slurmrl"),
        "git": _commit(record),
        "git_of_code": _commit(frozen),
        "code_sha256": [*record.get("code", {}).values()],
        "environments": [e for i, e in enumerate(environments) if e not in environments[:i]],
        "revisions": {n: commit for n, commit in revisions.items() if n != first},
        "data": data,
        "rewards": _rewards(config),
        "has_environment": bool(config.environments),
        "settings": _settings(config),
    }


def _rewards(config: Config) -> list[list[Any]]:
    if config.robot.simulator and not config.algorithm.is_offline:
        return [[SUCCESS, 1]]
    return [[reward.fn.rpartition(":")[2], reward.weight] for reward in config.rewards]


def _commit(record: Fields) -> Fields | None:
    return (git := record.get("git")) and {"commit": git["commit"], "dirty": git["dirty"]}


def _settings(config: Config) -> Fields:
    """Only numbers, switches and choices from a list, since free text may say anything."""
    foreign = tuple(f"{key}." for key in foreign_keys(config))
    return {
        key: value
        for key, value in flatten(config).items()
        if key.startswith(_SECTIONS) and (key in _CHOICES or isinstance(value, int | float))
        if not (key.startswith("rollout.") and config.algorithm.is_offline)
        if "args." not in key and key != "trainer.steps" and not f"{key}.".startswith(foreign)
    }


def _card(stages: list[Fields], library: str = "transformers", is_adapter: bool = False) -> str:
    base, methods = stages[0]["model"]["name"], [_plain(stage["method"]) for stage in stages]
    phases = [phase for stage in stages for phase in stage["phases"]]
    on_hub = (each["hub"] for phase in phases for each in phase.get("data", ()) if each["hub"])
    metadata: Fields = {
        "library_name": library,
        "tags": ["slurmrl", *dict.fromkeys(methods)],
        "datasets": [*dict.fromkeys(map(_plain, on_hub))],
    }
    # The hub would load an adapter on its `base_model`, which is wrong after an earlier stage.
    if parent := stages[-1]["model"]["name"] or (None if is_adapter else base):
        relation = "adapter" if is_adapter else "finetune"
        metadata |= {"base_model": _plain(parent), "base_model_relation": relation}
    lines = [
        f"---\n{yaml.safe_dump({name: value for name, value in metadata.items() if value})}---\n",
        f"# {_plain(base) if base else 'A model'}, trained with {' and then '.join(methods)}\n",
        f"This {'LoRA adapter' if is_adapter else 'model'} was post-trained with slurmrl. "
        f"`{STAGES}` has the facts below, and more of the settings.",
    ]
    for number, stage in enumerate(stages, 1):
        heading = f"Stage {number}" if len(stages) > 1 else "Training"
        lines += [f"\n## {heading}\n", *_stage_lines(stage, is_first=number == 1)]
    return "\n".join([*lines, ""])


def _stage_lines(stage: Fields, is_first: bool) -> Iterator[str]:
    model = stage["model"]
    source = "a local model" if is_first else "the stage before"
    if model["name"]:
        source = f"{_code(model['name'])} at revision {_code(model['revision'])}"
    adapter = ", with an adapter" if stage["began_with_adapter"] else ""
    yield f"- Run {_code(stage['run'])}, exported at step {stage['step']:d}."
    yield f"- It began from {source}{adapter}. The weights' hash is {_code(model['weights_hash'])}."
    for fork in stage["forked_from"]:
        how = (
            f"Forked at step {fork['step']:d} from"
            if fork["step"]
            else "Repeated from the inputs of"
        )
        yield f"- {how} run {_code(fork['run'])}."
    before: Fields = {}
    for phase in stage["phases"]:
        yield "\n### Steps {:d} to {:d}\n".format(*phase["steps"])
        if "settings" not in phase:
            yield "Nothing is recorded of these steps."
            continue
        yield "| | |\n|---|---|"
        yield from (f"| {name} | {text} |" for name, text in _phase_rows(phase, before) if text)
        before = phase["settings"]


def _phase_rows(phase: Fields, before: Fields) -> Iterator[tuple[str, str]]:
    """The settings are the main ones, and all that differ from those of the phase `before`."""
    shown = [
        _code(f"{key}={value}")
        for key, value in phase["settings"].items()
        if key in (*_HEADLINE, *_OF_ROLLOUTS) or (before and before.get(key) != value)
    ]
    yield "Settings", ", ".join(shown)
    rewards = [f"{_code(name)} x {weight:g}" for name, weight in phase["rewards"]]
    yield (
        "Rewards",
        ", ".join([*rewards, *(["an environment"] if phase["has_environment"] else [])]),
    )
    for each in phase["data"]:
        held_out = f", and {each['held_out']:,} held out" if each["held_out"] else ""
        origin = f" of {_code(each['hub'])}" if each["hub"] else ""
        hashes = "".join(f", {name} {_code(each[name])}" for name in _HASHES if each[name])
        label = "Training data" if each["split"] == "train" else "Evaluation data"
        yield label, f"{each['rows']:,} rows{origin}{held_out}{hashes}"
    yield "Git commit", _commit_text(phase["git"])
    if phase["git_of_code"] != phase["git"]:
        yield "Code frozen at", _commit_text(phase["git_of_code"])
    yield "Code's SHA-256", ", ".join(map(_code, phase["code_sha256"]))
    yield (
        "Other models",
        ", ".join(_code(f"{n}@{commit}") for n, commit in phase["revisions"].items()),
    )
    for packages in phase["environments"]:
        versions = {"slurmrl": phase["slurmrl"], **packages}.items()
        yield "Packages", ", ".join(f"{_plain(name)} {_plain(v)}" for name, v in versions if v)


def _commit_text(git: Fields | None) -> str:
    states = {True: "with uncommitted changes", False: "clean", None: "state unknown"}
    return f"{_code(git['commit'])}, {states[git['dirty']]}" if git else ""


def _plain(value: Any) -> str:
    """Text that neither Markdown nor HTML obeys."""
    return re.sub(r"[^\w./@=+-]", "?", str(value))


def _code(value: Any) -> str:
    return "unknown" if value is None else f"`{_plain(value)}`"

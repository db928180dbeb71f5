"""Prints docs/config.md from the schema:  python scripts/config_reference.py > docs/config.md"""

import ast
import inspect
import json
from itertools import pairwise
from typing import Literal, get_args, get_origin

from slurmrl.config.schema import REQUIRED, ROOT, Key

INTRODUCTION = """\
# Config

A config is a YAML file. Only `model.path`, `data.train` and, for RL, `rewards` or `robot.simulator`
are required. `key=value` on the command line overrides it, as in `trainer.lr=3e-6` or
`rewards.0.weight=2`.

- Paths in a file are relative to the file; in an override, to your shell.
- A value has the type of its key, not the one YAML would guess: `4:00:00` and `007` stay as typed.
- `${trainer.steps}` is another key, and `${oc.env:NAME}` a variable of your shell. Both are filled
  in at submission and saved with the run, so never use them for a secret. `\\${...}` is plain text.
- In `args`, which have no declared types, `true`, `false` and plain numbers are what they look
  like. Quote them to get text.
- `data.eval` has the keys of `data.train`, and `eval` may change them all. With one data set, leave
  `N` out, as in `data.eval.split=test`.
- "May change in" names the commands that may override a key of an existing run: `resume`, `scale`,
  `eval`, `export` and `fork`, which may also change all that `resume` may. The others refuse it. A
  resume can neither add nor remove a critic, a teacher or an environment.
- [Limits](limits.md#configs) says how large a config and a sweep may be.
- The tables are made from `config/schema/` by `scripts/config_reference.py`.
"""
# What these keys default to in the schema only stands in until the config is loaded.
SPECIAL_DEFAULTS = {
    "data.train": "required",
    "data.train.0.path": "required",
    "data.train.0.environment": "inherited",
    "rollout.max_new_tokens": "derived",
}


def row(key: Key, default: object, docstring: str) -> str:
    meaning = " ".join(docstring.split())
    for kind in (key.kind, *get_args(key.kind)):
        if get_origin(kind) is Literal:
            meaning = f"{', '.join(f'`{choice}`' for choice in get_args(kind))}. {meaning}"
    if bounds := key.bounds.describe():
        meaning += f" {bounds.capitalize()}."
    text = default if isinstance(default, str) else json.dumps(default, default=vars)
    shown = SPECIAL_DEFAULTS.get(key.name, "required" if default == REQUIRED else f"`{text}`")
    jobs = ", ".join(job.name.lower() for job in key.changed_by) or "none"
    return f"| `{key.name.replace('.0.', '.N.')}` | {shown} | {jobs} | {meaning} |\n"


def table(section: Key) -> str:
    """A row for each of the section's fields that a docstring follows."""
    text = f"\n## {section.name.removesuffix('.0') or 'Top level'}\n\n"
    text += "| Key | Default | May change in | Meaning |\n|---|---|---|---|\n"
    defaults = vars(section.kind())
    for field, following in pairwise(ast.parse(inspect.getsource(section.kind)).body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            name = field.target.id
            text += row(section.child(name), defaults[name], following.value.value)
    return text


def reference() -> str:
    repeats = ("data.eval.0", "data.train.0.environment", "eval.rewards.0")
    sections = [key for key in ROOT.walk() if key.is_section and not key.name.startswith(repeats)]
    return INTRODUCTION + "".join(map(table, sections))


if __name__ == "__main__":
    print(reference(), end="")

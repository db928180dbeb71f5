"""Prints docs/config.md from the schema:  python scripts/config_reference.py > docs/config.md"""

import ast
import inspect
import json
from dataclasses import is_dataclass
from itertools import pairwise
from typing import Literal, get_args, get_origin, get_type_hints

from omegaconf import MISSING

from slurmrl.config.schema import Config, ExtraLoss, Source, Teacher

ENTRIES = {
    "data.train": (Source, "data.train.N."),
    "algorithm.extra_losses": (ExtraLoss, "algorithm.extra_losses.N."),
    "distill.teachers": (Teacher, "distill.teachers.N."),
}
INTRODUCTION = """\
# Config

A config is a YAML file. Only `model.path`, `data.train` and, for RL, `rewards` are required.
`key=value` on the command line overrides it, as in `trainer.lr=3e-6` or `rewards.0.weight=2`.

- Paths in a file are relative to the file; in an override, to your shell.
- A value has the type of its key, not the one YAML would guess: `4:00:00` and `007` stay as typed.
- `${trainer.steps}` is another key, and `${oc.env:NAME}` a variable of your shell. Both are filled
  in at submission and saved with the run, so never use them for a secret. `\\${...}` is plain text.
- In `args`, which have no declared types, `true`, `false` and plain numbers are what they look
  like. Quote them to get text.
- `data.eval` has the keys of `data.train`. With one data set, leave `N` out, as in
  `data.eval.split=test`.
- A file may have 1 MiB, 32 levels and 10,000 values, counting each use of an alias or of `${...}`.
- The tables are made from `config/schema.py` by `scripts/config_reference.py`.
"""


def table(title: str, section: type, prefix: str) -> str:
    lines = [f"\n## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    hints, defaults = get_type_hints(section), section()
    for field, following in pairwise(ast.parse(inspect.getsource(section)).body[0].body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            name, meaning = field.target.id, " ".join(following.value.value.split())
            for hint in (hints[name], *get_args(hints[name])):
                if get_origin(hint) is Literal and len(get_args(hint)) > 1:
                    meaning = f"{', '.join(f'`{each}`' for each in get_args(hint))}. {meaning}"
            value = getattr(defaults, name)
            text = value if isinstance(value, str) else json.dumps(value)
            is_required = value == MISSING or prefix + name == "data.train"
            default = "required" if is_required else f"`{text}`"
            default = "derived" if prefix + name == "rollout.max_new_tokens" else default
            lines.append(f"| `{prefix}{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def reference() -> str:
    tables = [table("Top level", Config, "")]
    for name, hint in get_type_hints(Config).items():
        if is_dataclass(hint):
            tables.append(table(name, hint, f"{name}."))
            nested = {f"{name}.{n}": h for n, h in get_type_hints(hint).items() if is_dataclass(h)}
            tables += [table(key, section, f"{key}.") for key, section in nested.items()]
            tables += [table(key, *ENTRIES[key]) for key in ENTRIES if key.startswith(f"{name}.")]
        elif get_origin(hint) is list:
            tables.append(table(name, get_args(hint)[0], f"{name}.N."))
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    print(reference(), end="")

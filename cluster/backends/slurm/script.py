"""Renders a plan as a batch script, from our templates or the user's extension of them."""

import json
import shlex
from pathlib import Path
from typing import Any

import jinja2

from ....config.errors import BadInput, suggest
from ....config.schema import Config
from ....config.secrets import refuse_in_script
from ....config.text import read_lines
from ....protocol.run.directory import Run
from ....protocol.run.stages import ParentWeights
from ....protocol.run.submission import Ending, Submission
from ...containers.entry import kernel_folder, make_entry, shared_folders
from ...plan.placement import Plan
from ..base import MAX_FAILED_STARTS, keeper_command
from .directives import quote_directive, run_directives, srun_command

_OURS = "job.sbatch.j2"
_OPEN_BLOCKS = ("directives", "prologue", "epilogue")


def render(
    config: Config,
    plan: Plan,
    run: Run,
    submission: Submission,
    extra: int | None = None,
    token: str = "",
) -> str:
    """Return the script of the submission's job, or of its extra node with that number."""
    folder = submission.job(extra).folder
    directives = run_directives(config, plan, folder)
    awaited = ParentWeights.to_come(config, run) if extra is None else None
    if awaited and (job_id := awaited.run.submissions()[-1].job_ref().job_id):
        # Not afterok, which a time limit would never satisfy, and a failure would leave waiting.
        after = [directives.get("dependency"), f"afterany:{job_id}"]
        directives["dependency"] = ",".join(filter(None, after))
    shared, kernels = shared_folders(config, run), kernel_folder(config)
    preface = f"{run.root} has failed before its end. Resume it, and then this run. Its error:\n"
    values = {
        "config": config,
        "plan": plan,
        "run_dir": run.root,
        "folder": folder,
        "token": token,
        "number": submission.number,
        "parent": awaited and awaited.run.root,
        "stages_ending": json.dumps(vars(Ending("failed", preface))).removesuffix('"}'),
        "names_cluster": "clusters" in directives,
        "directives": [
            f"--{name}" if value == "true" else f"--{name}={quote_directive(value)}"
            for name, value in directives.items()
        ],
        "asks_by_gres": "gres" in directives,
        "entry": make_entry(config, folder, shared, plan.gpus_per_node, kernels),
        "srun": srun_command(directives),
        "keeper": keeper_command(run, submission, extra)[1:],
        "max_failed_starts": MAX_FAILED_STARTS,
    }
    placed = jinja2.DictLoader({_OURS: f'{{% extends "{plan.placement}.sbatch.j2" %}}'})
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([placed, jinja2.PackageLoader("slurmrl.templates", "")]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quote": lambda value: shlex.quote(str(value)), "quote_all": shlex.join}
    if config.cluster.template:
        return _render_users_template(templates, Path(config.cluster.template), values)
    return templates.get_template(_OURS).render(values)


def _render_users_template(
    templates: jinja2.Environment, path: Path, values: dict[str, Any]
) -> str:
    text = "".join(read_lines(path))
    refuse_in_script(str(path), text)
    try:
        template = templates.from_string(text)
        # Jinja would silently drop a misspelt block, and any text outside a block.
        for name in template.blocks.keys() - set(_OPEN_BLOCKS):
            raise BadInput(f"{path}: there is no block {name!r}. {suggest(name, _OPEN_BLOCKS)}")
        body = templates.parse(text).body
        if not any(isinstance(node, jinja2.nodes.Extends) for node in body):
            raise BadInput(f'{path} must begin with {{% extends "{_OURS}" %}}')
        for node in body:
            if isinstance(node, jinja2.nodes.Output) and not _is_blank(node):
                raise BadInput(f"{path}, line {node.lineno}: this text is in no block")
        return template.render(values)
    except jinja2.TemplateSyntaxError as error:
        raise BadInput(f"{path}, line {error.lineno}: {error.message}") from None
    except jinja2.TemplateError as error:
        raise BadInput(f"{path}: {type(error).__name__}: {error}") from None


def _is_blank(output: jinja2.nodes.Output) -> bool:
    return all(not getattr(part, "data", "a value").strip() for part in output.nodes)

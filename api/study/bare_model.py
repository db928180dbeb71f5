"""Evaluating a model that no run has trained, on the data and the rewards of a config.

The model, the rows and the code are frozen into a run directory that never trains. The evaluation
is that of its step 0, so all that works on a run's evaluations works on this one too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from ...config.errors import BadInput
from ...config.load import load_config
from ...config.schema import Checkpoint, Config, Tracking, Trainer
from ...data.preparation.own_rows import sets_by_key
from ...protocol.run.directory import Run
from ...protocol.run.side import SideFolder
from ...protocol.run.stages import ParentWeights
from ...protocol.run.submission import Ending
from ..evaluate import check_request, evaluate, for_evaluating, refuse_replaced
from ..login_node import checks, site, warn
from ..login_node.draft import draft_run
from ..new_run import freezing

# These overrides go to the evaluation's job too, which would otherwise work out its own values.
_OF_THE_JOB = (
    "cluster.", "eval.samples", "eval.top_", "rollout.temperature", "rollout.top_",
    "rollout.tensor_parallel", "rollout.expert_parallel", "rollout.gpu_memory",
)  # fmt: skip


def evaluate_model(
    config_file: Path,
    overrides: Sequence[str] = (),
    samples: int | None = None,
    ks: Sequence[int] = (),
    threshold: float | None = None,
    split: str = "eval",
    profiles: Sequence[Path] = (),
) -> SideFolder:
    """Start an evaluation of the config's `model.path`, as `evaluate` does for a run.

    Its folder is beside the config's `run_dir`, which stays free for training, unless an override
    names one. An error leaves nothing behind.
    """
    check_request(samples, ks, threshold, split)
    overrides = [*overrides, f"eval.samples={samples}"] if samples else overrides
    given = {override.partition("=")[0] for override in overrides}
    config = load_config(config_file, overrides, profiles, trains=False)
    refuse_replaced(config, given)
    if (parent := ParentWeights.named_by(config.model.path)) and not parent.export():
        raise BadInput(
            f"model.path names a run. Use: dispatch_job eval {parent.run.root} --steps N"
        )
    run = Run(Path(config.run_dir or ""))
    run = run if "run_dir" in given else _beside(run)
    config, plan = site.settle(_without_training(config, given, split))
    checks.check_run_dir(run)
    checks.check_files(config)
    with draft_run(config, plan) as (draft, warnings):
        warn(warnings)
        draft.prepared = draft.prepared._replace(facts=replace(draft.prepared.facts, trains=False))
        with freezing(run, draft, plan, config_file) as submission:
            submission.end(Ending("stopped"))
            run.show(submission)
            of_job = [override for override in overrides if override.startswith(_OF_THE_JOB)]
            return evaluate(run, of_job, "0", None, ks, threshold, split)


def _beside(run: Run) -> Run:
    names = (f"{run.root.name}-eval" + (f"-{number}" if number > 1 else "") for number in count(1))
    return Run(next(path for path in map(run.root.with_name, names) if not path.exists()))


def _without_training(config: Config, given: set[str], split: str) -> Config:
    """Drop all that only training needs, so that a model need not be trainable here."""
    if config.algorithm.is_offline:  # its training rows need not have prompts
        sets = sets_by_key(config, accepts_images=False).values()  # with what they inherit
        own = [each.source for each in sets if each.split == "eval"]
        config = config.with_values({"data.train": [], "data.eval": own})
    # Every row is evaluated, and the file may be the one that this evaluation is to write.
    train = [
        replace(source, pass_rates=None, min_pass_rate=None, max_pass_rate=None)
        for source in config.data.train
    ]
    trainer, gpus = config.trainer, config.cluster.gpus_per_node
    values = {
        "data.train": train,
        "lora": config.lora,  # which may name an adapter to evaluate
        "trainer": Trainer(steps=trainer.steps, dtype=trainer.dtype, fp32_head=trainer.fp32_head),
        "checkpoint": Checkpoint(),
        "tracking": Tracking(),
        "cluster.gpus_per_node": gpus and 1,  # the job finds out how many the model needs
        "rollout.expert_parallel": False,
        **dict.fromkeys(("rollout.nodes", "rollout.tensor_parallel", "rollout.sleep")),
        **dict.fromkeys(("cluster.placement", "cluster.rollout_gpus")),
    }
    return for_evaluating(config, given, split).with_values(values)

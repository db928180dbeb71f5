"""Fitting a config to the site: its back end, its GPUs, its container and its packages."""

import os

from ...cluster.backends import automatic_choice, backend_for
from ...cluster.containers.runtimes import choose_runtime, image_has_module
from ...cluster.node.environment import computes_on_gpu
from ...cluster.plan.placement import Plan, make_plan, node_count
from ...config.errors import BadInput
from ...config.load import flatten
from ...config.schema import Config
from ...config.secrets import refuse_secrets
from ...rollout.engines.table import engine_spec
from ...tracking.mirrors.destinations import destinations_of


def settle(config: Config, saved: Config | None = None) -> tuple[Config, Plan]:
    """Fill in what depends on this machine, so that the nodes need not guess, and place the job."""
    config = settle_backend(config, saved)
    gpus = backend_for(config).gpus_per_node(config, node_count(config))
    if gpus != config.cluster.gpus_per_node:
        config = config.with_derived({"cluster.gpus_per_node": gpus})
    return config, make_plan(config)


def settle_backend(config: Config, saved: Config | None = None) -> Config:
    """Choose the back end and the container's runtime, and refuse a config that holds a secret.

    For a later job of a run, `saved` is the run's config, whose values are on disk already.
    """
    known = flatten(saved) if saved else {}
    refuse_secrets(config, {k: v for k, v in flatten(config).items() if v != known.get(k)})
    if name := automatic_choice(config):
        config = config.with_derived({"cluster.backend": name})
    if container := backend_for(config).container(config):
        config = config.with_values({"cluster.container.runtime": choose_runtime(container)})
    return config


def check_job(config: Config, plan: Plan) -> list[str]:
    """Refuse a run, a resume or an extra node that cannot start from here. Returns warnings."""
    return [*backend_for(config).check(config), *check_engine(config, plan)]


def check_tracking(config: Config) -> list[str]:
    """Refuse a job that could not make a copy that its config asks for. Returns warnings."""
    warnings = []
    for destination in destinations_of(config):
        key = f"tracking.{destination.key}"
        if advice := destination.advice_if_missing():
            problem = f"{key}: {advice}"
            warnings.append(refuse_unless_in_image(config, destination.name, key, problem))
        try:
            destination.check_variables({**os.environ, **config.cluster.env})
        except BadInput as error:
            # A line such as `export WANDB_API_KEY=$(cat FILE)` may yet supply what is lacking.
            if f"{destination.name.upper()}_" not in "\n".join(config.cluster.setup):
                raise BadInput(f"{key}: {error}") from None
    return warnings


def check_engine(config: Config, plan: Plan) -> list[str]:
    """Refuse a job that would lack its engine's package. Returns warnings."""
    engine = engine_spec(config, computes_on_gpu(plan, {**os.environ, **config.cluster.env}))
    if (plan.workers or engine.serves_trainer) and (advice := engine.advice_if_missing()):
        return [refuse_unless_in_image(config, engine.package, "rollout.engine", advice)]
    return []


def refuse_unless_in_image(config: Config, module: str | None, key: str, problem: str) -> str:
    """Raise `problem`, unless it is a missing module that the job's image may have: then warn."""
    container = backend_for(config).container(config)
    if not (module and container):
        raise BadInput(problem)
    # Through a mount or PYTHONPATH, the job may find what a bare look into the image would not.
    has_more_paths = container.mounts or "PYTHONPATH" in config.cluster.env
    if (found := image_has_module(container, module)) is False and not has_more_paths:
        raise BadInput(f"{problem}\nThe image has no module {module} either.")
    verb = "has" if found else "must have"
    return f"{key} needs {module}, which is not here. The image {verb} it."

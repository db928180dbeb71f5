"""One W&B run, opened so that it gets nothing but the rows and parameters that it is given."""

import os
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...config.secrets import hide, known_secrets, looks_secret
from ...protocol import files
from ...protocol.run.directory import Run
from ..feed import parameters
from ..log import Record
from .destinations import wandb_mode

LIVE_SUFFIX = "-live"
_KEPT_VARIABLES = ("WANDB_MODE", "WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_CACHE_DIR")
_SETTINGS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "docker": "",
    "finish_timeout": 300,
    "finish_timeout_raises": True,
    "host": "",
    "label_disable": True,
    "program": "slurmrl",
    "sagemaker_disable": True,
    "save_code": False,
    "silent": True,
    "symlink": False,
    "use_dot_wandb": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "x_transaction_log_flush_interval": 1,
}


class WandbSession:
    """Takes a run's rows from the first on, and leaves out those that W&B has already.

    A row's position is W&B's own `_step`, so all syncs must give one id the same rows in the same
    order. The curves are drawn against `step`, since an evaluation is logged after later steps.
    """

    def __init__(self, run: Run, config: Config, id: str, name: str) -> None:
        self.id, self._rows, self._secrets = id, 0, known_secrets(config)
        mode = wandb_mode(os.environ)
        # An upload's files are of no use afterwards, and must not replace those of an offline job.
        self._scratch = tempfile.TemporaryDirectory(prefix="slurmrl-", ignore_cleanup_errors=True)
        self._is_offline = mode == "offline"
        if self._is_offline:
            _remove_earlier_files(run.root / "wandb", id)
        entity, _, project = (config.tracking.wandb or "slurmrl").rpartition("/")
        wandb = _import_wandb()
        root = str(run.root) if self._is_offline else self._scratch.name
        settings = wandb.Settings(mode=mode, root_dir=root, **_SETTINGS)
        with chdir("/"):  # wandb would send a config-defaults.yaml in the working directory
            wandb.setup(settings)
            self._remote = wandb.init(
                entity=entity or None,
                project=project,
                id=id,
                name=name,
                group=config.tracking.experiment or config.name,
                resume=None if self._is_offline else "allow",
                reinit="create_new",
                settings=settings,
            )
        self._present = self._remote.step  # online, the row after the server's last; offline, 0
        self._remote.config.update(self._parameters(config), allow_val_change=True)
        self._remote.define_metric("step")
        self._remote.define_metric("*", step_metric="step")

    @property
    def is_lost(self) -> bool:
        """Whether its files are gone, as when another offline sync has taken over."""
        return not Path(self._remote.settings.sync_file).parent.exists()

    def add(self, record: Record, points: dict[str, float]) -> None:
        if self._rows >= self._present:
            row = {hide(name, self._secrets): value for name, value in points.items()}
            row |= {"step": record["step"], "_timestamp": record["time"]}
            self._remote.log(row, step=self._rows, commit=True)
        self._rows += 1

    def finish(self, has_failed: bool = False) -> str:
        """Wait until all is written or uploaded, and return where it is."""
        place = self._remote.settings.sync_dir if self._is_offline else self._remote.url
        self._remote.finish(exit_code=int(has_failed))
        self._scratch.cleanup()
        return place

    def _parameters(self, config: Config) -> dict[str, object]:
        return {
            key: value if isinstance(value, int | float | None) else hide(str(value), self._secrets)
            for key, value in parameters(config, with_text=False).items()
        }


def _import_wandb() -> Any:
    """Variables meant for the user's own scripts could add files, or put the rows elsewhere."""
    for name, value in list(os.environ.items()):
        # Secrets stay, so that they are still known and hidden.
        if name.startswith("WANDB_") and not (name in _KEPT_VARIABLES or looks_secret(name, value)):
            del os.environ[name]
    # The second keeps wandb from asking Kubernetes for the image, before it reads our settings.
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_DOCKER="")
    import wandb

    return wandb


def _remove_earlier_files(folder: Path, id: str) -> None:
    """Offline, wandb cannot continue a file. The new one gets all rows, and replaces the others."""
    for name in files.list_names(folder):
        is_same_kind = name.endswith(LIVE_SUFFIX) == id.endswith(LIVE_SUFFIX)
        if name.startswith("offline-run-") and is_same_kind:
            files.remove(folder / name)

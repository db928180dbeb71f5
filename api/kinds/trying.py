"""What `try` asks of each kind of policy, and the device on which a model then runs."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from ...config.errors import BadInput
from ...config.kinds import KINDS
from ...config.schema import Config
from ...data.group import Failures
from ...data.store import Row
from ...rollout.foreground.producer import Foreground
from ...rollout.foreground.served import ModelUrl
from ...rollout.foreground.text import TurnWatcher
from ...rollout.producer import ScoredGroup
from ...runtime.device import compute_dtype, select_device
from ..login_node import log


class TrialRequest(NamedTuple):
    """The arguments of `try_config`."""

    watcher: TurnWatcher
    prompts: int
    url: ModelUrl | None
    output: Path | None


class Tried(NamedTuple):
    """One row's samples, in the terms of `samples --json`."""

    samples: list[dict[str, Any]]
    failures: Failures
    doubts: tuple[str, ...] = ()


class KindTrial(Protocol):
    """Constructing one checks the request, and prepares the first rows in a folder."""

    def start(self, foreground: Foreground) -> None:
        """Load the user's code, and then the model. From here on, calls come from a thread."""

    def play(self, index: int, row: Row) -> Tried: ...


class PreviewFolder:
    """Where a policy that is no language model leaves its images or videos."""

    def __init__(self, config: Config, request: TrialRequest) -> None:
        if request.url:
            title = KINDS[config.model.kind].title.capitalize()
            raise BadInput(f"--url is for a language model. {title} runs in this process.")
        self._path = request.output or Path("try-samples")

    def create(self) -> None:
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)  # the data may be private
        except OSError as error:
            raise BadInput(f"--output: cannot create {self._path}: {error.strerror}") from None

    def save(self, row: Row, group: ScoredGroup) -> Tried:
        pictures, samples = {each.name: each for each in group.previews}, list[dict[str, Any]]()
        for place, record in enumerate(group.records, 1):
            paths = []
            for name in record.get("images", ()):
                paths.append(path := self._path / f"row-{row.number}-{place}{Path(name).suffix}")
                path.write_bytes(pictures[name].content)
            samples.append(record | {"images": [*map(str, paths)]})
        return Tried(samples, group.failures)


def device_for(
    config: Config, parameters: int, advice: str = "Try a smaller one."
) -> tuple[Any, str]:
    """Return the first GPU or else the CPU, with the dtype. Refuses weights that do not fit."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    device, dtype = select_device(on_gpu), compute_dtype(config, on_gpu)
    size = parameters * getattr(torch, dtype).itemsize
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    if size > free:
        place = "the GPU" if on_gpu else "this machine, without a GPU,"
        raise BadInput(
            f"the model's weights take {size / 1e9:,.1f} GB in {dtype}, and {place} has "
            f"{free / 1e9:,.1f} GB free. {advice}"
        )
    log.info(f"Loading {config.model.path} on the {'GPU' if on_gpu else 'CPU'}.")
    return device, dtype

"""`remote` for a server that speaks the protocol of Cosmos-RL's reward service."""

import io
import json
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...config.errors import BadInput, suggest
from ...data.store import Row, prompt_text
from ...protocol.clock import awake_time
from ..batch import Batch, Result, check_fields
from ..outage import ServiceDown
from ..served import Rejected, ServerReward

_NOT_READY = 400
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


@dataclass(kw_only=True)
class CosmosRemote(ServerReward):
    """Enqueues a prompt's samples for the server's reward `cosmos`, and polls for their scores."""

    cosmos: str
    score_key: str | None = None
    """Which of the reward's lists of scores counts, if it has several."""
    clamp: list[float] | None = None
    fps: float = 16
    columns: dict[str, str] = field(default_factory=dict)
    """Further fields of the request, each with the column that fills it."""
    media = ("images", "videos")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clamp is not None and not (len(self.clamp) == 2 and self.clamp[0] < self.clamp[1]):
            raise BadInput("clamp must be the lowest score and the highest, as in [-5, 5]")
        if not self.fps > 0:
            raise BadInput("fps must be more than 0")
        self._api = self.url.rstrip("/").removesuffix("/api/reward/enqueue") + "/api/reward"

    def check(self, row: Row) -> None:
        for column in map(str, self.columns.values()):
            if column not in row.columns:
                advice = suggest(column, row.columns)
                raise BadInput(f"no column {column!r} for args.columns. {advice}")

    def __call__(self, batch: Batch) -> Result:
        deadline, pause = awake_time() + self._seconds, _FIRST_PAUSE_SECONDS
        enqueue = {"content": self._body(batch)}
        uuid = self.send(f"{self._api}/enqueue", enqueue, lambda reply: reply["uuid"], deadline)
        pull, read = {"data": {"uuid": uuid, "type": self.cosmos}}, partial(self._read, batch.size)
        while True:
            try:
                return self.send(f"{self._api}/pull", pull, read, deadline)
            except Rejected as refusal:
                if refusal.status != _NOT_READY:
                    raise
            if awake_time() + pause > deadline:  # such a server drops requests without a word
                raise ServiceDown(
                    f"{self.url} gave no scores within {self._seconds:.3g} s. It is overloaded, "
                    f"or has no reward {self.cosmos!r}"
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _body(self, batch: Batch) -> bytes:
        """A line of JSON, and then a `.npy` file, in which a video has its channels first."""
        import numpy as np

        assert batch.pixels is not None
        row, count, pixels = batch.row, batch.size, batch.pixels
        settings = {name: [row.columns[str(key)]] * count for name, key in self.columns.items()}
        request: dict[str, Any] = settings | {"prompts": [prompt_text(row.prompt)] * count}
        request |= {"reward_fn": {self.cosmos: 1.0}, "media_type": batch.medium.removesuffix("s")}
        if batch.medium == "videos":
            request["video_infos"] = [{"video_fps": self.fps}] * count
            pixels = np.ascontiguousarray(pixels.transpose(0, 4, 1, 2, 3))
        body = io.BytesIO()
        body.write(json.dumps(request).encode() + b"\n")
        np.save(body, pixels, allow_pickle=False)
        return body.getvalue()

    def _read(self, count: int, reply: Any) -> Result:
        if reply.get("error"):
            raise BadInput(f"the server's {self.cosmos} failed: {reply['error']!s:.500}")
        scores = {
            name: values
            for name, values in reply["scores"].items()
            if isinstance(values, list) and len(values) == count
        }
        name = self.score_key or (next(iter(scores)) if len(scores) == 1 else self.cosmos)
        if name not in scores:
            lists = ", ".join(scores) or "none"
            raise BadInput(
                f"args.score_key must name one of the lists of {count} scores: {lists:.500}"
            )
        values = scores.pop(name)
        result = Result.per_completion(count, values.__getitem__)
        check_fields(scores)
        result.details = scores
        if self.clamp:
            low, high = self.clamp
            result.values = [v if v is None else min(max(v, low), high) for v in result.values]
        return result

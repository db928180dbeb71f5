"""A run's copy in Weights & Biases, which can neither delete a row nor overwrite one.

So the main W&B run gets a step only once a checkpoint holds it, and a job also feeds a second one
with every step as it happens. The id and the rows of each follow from the run directory alone. No
file records what was sent, and any sync can go on where another was killed.
"""

import hashlib
import math
import sys
from contextlib import suppress

from ...config.schema import Config
from ...config.secrets import known_secrets
from ...protocol.files import Damaged
from ...protocol.run.access import as_private_as
from ...protocol.run.directory import Run
from ...protocol.weights.checkpoints import find_start, saved_step
from .. import history
from ..feed import LIVE, Feed, marker_of, points_of
from .wandb_session import LIVE_SUFFIX, WandbSession


def open_copy(run: Run, config: Config, in_job: bool) -> "WandbCopy":
    return WandbCopy(run, config, with_live=in_job)


class WandbCopy:
    def __init__(self, run: Run, config: Config, with_live: bool) -> None:
        self._run, self._config, self._with_live = run, config, with_live
        self.secrets = known_secrets(config)
        # A copied directory has the original's id and may go its own way. A moved one keeps this.
        self._id = hashlib.sha256(f"{run.id} {run.root.stat().st_ino}".encode()).hexdigest()[:16]
        self._main: WandbSession | None = None
        self._live: WandbSession | None = None
        self._has_failed = False
        self._newest, self._rewind = 0, 0
        """The newest attempt that has been looked at, and the newest that was a rewind."""

    def sync(self, state: str) -> None:
        self._has_failed = state == "failed"
        try:
            with as_private_as(self._run.root):
                self._send_saved_steps()
                if self._with_live:
                    self._send_live_steps()
        except Exception:
            with suppress(Exception):  # the first error names the cause
                self._disconnect(exit_code=1)
            raise

    def hangs(self) -> bool:
        return False

    def close(self) -> str:
        try:
            places = [each.finish(self._has_failed) for each in (self._main, self._live) if each]
        finally:
            self._disconnect()
        return places[0] if places else ""

    def _disconnect(self, exit_code: int = 0) -> None:
        """End wandb's helper process, which may be what has failed, and which has a run's umask."""
        self._main = self._live = None
        if wandb := sys.modules.get("wandb"):
            wandb.teardown(exit_code)

    def _send_saved_steps(self) -> None:
        saved = saved_step(self._run)  # before the rows: they are logged before a checkpoint
        attempts = history.surviving_attempts(self._run)
        rewind = self._last_rewind(attempts[-1][0].number if attempts else 0)
        id = f"{self._id}-{rewind}"
        if self._main is None or self._main.id != id or self._main.is_lost:
            if self._main:
                self._main.finish()
            name = f"{self._config.name} (rewound in attempt {rewind})" if rewind else None
            self._main = WandbSession(self._run, self._config, id, name or self._config.name or "")
            self._feed, self._sent = Feed(), set[tuple[str, int]]()
        # Until the first checkpoint, a restart would repeat even the evaluation of step 0.
        is_waiting = saved == 0
        for number, record in self._feed.records(attempts):
            # No record overtakes one that waits, or their order would depend on when syncs ran.
            if is_waiting := is_waiting or record["step"] > saved:
                self._feed.hold(number, record)
            elif (key := (marker_of(record), record["step"])) not in self._sent:
                self._sent.add(key)
                self._main.add(record, points_of(record))

    def _send_live_steps(self) -> None:
        if self._live is None or self._live.is_lost:
            if self._live:
                self._live.finish()
            id, name = self._id + LIVE_SUFFIX, f"{self._config.name} (live)"
            self._live, self._live_feed = WandbSession(self._run, self._config, id, name), Feed()
        attempts = self._run.attempts()
        # A finite last step tells the feed that an attempt has ended.
        whole = [(each, math.inf if each is attempts[-1] else sys.maxsize) for each in attempts]
        for _, record in self._live_feed.records(whole):
            points = {f"live/{n}": value for n, value in points_of(record).items() if n in LIVE}
            self._live.add(record, points)

    def _last_rewind(self, newest: int) -> int:
        """The last attempt that gave up saved steps, by `--from-step` or for a damaged checkpoint.
        It is 0 if none has."""
        for attempt in map(self._run.attempt, range(newest, self._newest, -1)):
            start, record = find_start(self._run, attempt), None
            with suppress(Damaged):
                record = attempt.record()
            # Without its record it may have been one, and a needless new run is the lesser harm.
            if start and (record is None or record.note or start.step < record.step):
                self._rewind = attempt.number
                break
        self._newest = max(newest, self._newest)
        return self._rewind

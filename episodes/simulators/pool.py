"""Many simulators behind one interface: reset these, step these by a chunk, and take what is in."""

import selectors
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ...config.errors import BadInput
from ...protocol.clock import awake_time
from ..adapters.guest import Guest
from .simulation import Moment, Scene, TaskFacts
from .wire import MessageReader, send

Key = TypeVar("Key", bound=Hashable)
"""The caller's name for an episode."""
# A library's threads would only get in the way of the other simulators.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Breakdown(NamedTuple):
    """A simulator raised an error, died or hung. Its episode is over, and so is its process."""

    cause: str


class _Seat:
    """One simulator's process."""

    def __init__(self, guest: Guest) -> None:
        self.channel = guest.connect(seed=0)
        self.reader = MessageReader(self.channel)
        self.task: str | None = None
        self.key: Any = None
        self.deadline: float | None = None
        """When the answer is due that it is working on."""


class SimulatorPool(Generic[Key]):
    """No call waits for a simulator but `take`. The processes start when they are first needed,
    and end with this one, however it ends. What no other try would mend raises BadInput."""

    def __init__(
        self,
        scene: Scene,
        count: int,
        timeout: float,
        python: str | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        module, variables = (
            Path(__file__).with_name("guest.py"),
            _ONE_THREAD | {**(variables or {})},
        )
        key = "robot.simulator_python"
        self._guest = Guest("numpy", python, asdict(scene), module, key, variables)
        self._count, self._timeout = count, timeout
        self._seats: list[_Seat] = []
        self._playing: dict[Key, _Seat] = {}
        self._selector = selectors.DefaultSelector()

    @property
    def working(self) -> int:
        """How many simulators owe an answer."""
        return sum(seat.deadline is not None for seat in self._seats)

    @property
    def free(self) -> int:
        """How many more episodes can begin now."""
        return self._count - len(self._seats) + len(self._idle())

    @property
    def built(self) -> set[str | None]:
        """The tasks that free simulators have built already. Another may take seconds."""
        return {seat.task for seat in self._idle()}

    def reset(self, key: Key, task: str, initial_state: int, frames: int = 0) -> None:
        """Begins an episode in a free simulator, which it keeps to its end."""
        self._seat(key, task)
        self._ask(key, "reset", task, initial_state, frames)

    def step(self, key: Key, actions: np.ndarray) -> None:
        """Continues an episode whose last moment was taken."""
        self._ask(key, "step", actions)

    def take(self, seconds: float) -> list[tuple[Key, Moment | Breakdown]]:
        """What has come in. If nothing has, it waits that long at most."""
        taken: list[tuple[Key, Moment | Breakdown]] = []
        for key, answer in self._answers(seconds):
            taken.append((key, answer if isinstance(answer, Breakdown) else Moment(*answer)))
            if isinstance(moment := taken[-1][1], Moment) and moment.is_over:
                self._release(key)
        return taken

    def survey(self, key: Key, task: str) -> TaskFacts | Breakdown:
        """Tries a task in a pool that plays nothing else, and waits for the result."""
        self._seat(key, task)
        self._ask(key, "survey", task)
        while not (answers := list(self._answers(1))):
            pass
        self.abort()
        return answer if isinstance(answer := answers[0][1], Breakdown) else TaskFacts(*answer)

    def abort(self) -> None:
        """Forgets every episode. The simulators stay, and are free once they have answered."""
        for key in list(self._playing):
            self._release(key)

    def close(self) -> None:
        for seat in list(self._seats):
            self._end(seat)
        self._selector.close()
        self._guest.close()

    def _idle(self) -> list[_Seat]:
        return [seat for seat in self._seats if seat.key is None and seat.deadline is None]

    def _seat(self, key: Key, task: str) -> None:
        idle = self._idle()
        seat = next((seat for seat in idle if seat.task == task), None)
        if not seat and len(self._seats) < self._count:
            self._seats.append(seat := _Seat(self._guest))
            self._selector.register(seat.channel, selectors.EVENT_READ, seat)
        seat = self._playing[key] = seat or idle[0]
        seat.key, seat.task = key, task

    def _ask(self, key: Key, *request: Any) -> None:
        seat = self._playing[key]
        seat.deadline = awake_time() + self._timeout
        with suppress(ConnectionError):  # it has died, as reading will show
            send(seat.channel, request)

    def _answers(self, seconds: float) -> Iterator[tuple[Key, Any]]:
        """Those for episodes that are forgotten are left out."""
        while events := self._selector.select(seconds):
            seconds = 0
            for seat in [event.data for event, _ in events]:
                key, answer = seat.key, self._read(seat)
                if key is not None and answer:
                    yield key, answer
        now = awake_time()
        for seat in [seat for seat in self._seats if now > (seat.deadline or now)]:
            cause = f"it gave no answer in robot.simulator_timeout_seconds={self._timeout:g}"
            key, breakdown = seat.key, self._end(seat, cause)
            if key is not None:
                yield key, breakdown

    def _read(self, seat: _Seat) -> Any:
        try:
            answer = seat.reader.read()
        except EOFError:
            return self._end(seat, "its process died")
        if answer is None:  # the rest may have had to wait for us
            seat.deadline = awake_time() + self._timeout
            return None
        seat.deadline = None
        if answer.get("is_certain"):
            raise BadInput(f"robot.simulator: {answer['error']}")
        return self._end(seat, answer["error"]) if "error" in answer else answer["result"]

    def _release(self, key: Key) -> None:
        if seat := self._playing.pop(key, None):
            seat.key = None

    def _end(self, seat: _Seat, cause: str = "") -> Breakdown:
        """Closing its socket kills the process, and all that it has started."""
        self._release(seat.key)
        self._seats.remove(seat)
        self._selector.unregister(seat.channel)
        seat.channel.close()
        return Breakdown(cause)

"""In a guest: a `Simulation`, which each fork serves to a worker for as long as it lives."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

from .base import Unplayable
from .rendering import NO_EGL, wastes_gpu
from .simulation import Scene, Simulation
from .wire import MessageReader, send

_HERE = os.path.dirname(__file__)


class SimulationServer:
    """Making it imports the simulator. Only a fork builds one, and with it a renderer."""

    def __init__(self, **scene: Any) -> None:
        try:
            self._simulation = Simulation(Scene(**scene))
        except Unplayable as error:
            raise SystemExit(f"robot.simulator: {error}") from None
        if wastes_gpu() and any(len(shape) == 3 for shape in scene["observed"].values()):
            print(NO_EGL, file=sys.stderr, flush=True)
        gc.freeze()  # so that the forks go on sharing what has been imported

    def serve(self, channel: socket.socket) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm warns every process
        with suppress(OSError):  # so that waking this one does not hold up the worker's next batch
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        reader = MessageReader(channel)
        try:
            while True:
                if request := reader.read():
                    send(channel, self._answer(*request))
        except (EOFError, ConnectionError):
            return

    def _answer(self, method: str, *arguments: Any) -> dict[str, Any]:
        try:
            return {"result": getattr(self._simulation, method)(*arguments)}
        except Unplayable as error:
            return {"error": str(error), "is_certain": True}
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [f for f in report.stack if not f.filename.startswith(_HERE)]
            return {"error": "".join(report.format()).rstrip()[-4000:], "is_certain": False}

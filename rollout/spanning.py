"""A worker that spans nodes. Its first node runs the worker's loop, and on each of the others a
process only holds more of the engine's GPUs. They start and end together."""

import os
import socket
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ..protocol.exchange.meetings import Meeting, Meetings, WorkerNode
from ..protocol.run.attempt import Failure
from ..runtime.children import kill_descendants
from ..runtime.ports import free_port
from ..runtime.process import Process

_POLL_SECONDS = 1.0


def meet(process: Process, seed: int) -> WorkerNode | None:
    """Announce a meeting or wait for one, and from then on end this process if it is called off.
    Returns None for a worker on a single node."""
    assignment, plan = process.assignment, process.assignment.memory.worker
    assert plan is not None
    if plan.nodes == 1:
        return None
    meetings = Meetings(process.submission.folder, assignment.launch)
    position = assignment.worker_nodes.index(assignment.node)
    index = position % plan.nodes
    first = assignment.worker_nodes[position - index]
    if index:
        while not (meeting := meetings.current(first)):
            process.report()
            time.sleep(_POLL_SECONDS)
    else:
        meeting = meetings.announce(first, socket.gethostname(), free_port(), plan, seed)
    process.report(meeting=meeting.name)
    threading.Thread(target=_watch, args=(process, meetings, meeting), daemon=True).start()
    return WorkerNode(meeting, index)


def stand_by(process: Process, is_alive: Callable[[], bool]) -> NoReturn:
    """The rest of a further node's life. The first node's agent is the one to notice a hang."""
    while is_alive():
        # A start that got this far counts as progress, as a worker's first delivery does.
        process.report(is_loading=False, delivered=1)
        time.sleep(_POLL_SECONDS)
    _fail(process, "one of the engine's processes has ended")


def _watch(process: Process, meetings: Meetings, meeting: Meeting) -> None:
    while (reason := meetings.why_called_off(meeting)) is None:
        time.sleep(_POLL_SECONDS)
    _fail(process, f"another of the worker's nodes has ended: {reason}")


def _fail(process: Process, message: str) -> NoReturn:
    """The same message twice is no reason to give up, since the cause lies elsewhere."""
    process.report(failure=vars(Failure(message, "peer")))
    kill_descendants(os.getpid())
    os._exit(1)

"""Running code that may start processes, and leaving none of them behind."""

import os
import signal
import socket
from contextlib import suppress

from .children import adopt_orphans, become_child, kill_descendants, on_parent_death

END = signal.SIGUSR2
"""The signal that ends the code and all it started. Send it to the process that you started."""


def become_server() -> socket.socket:
    """Set this process up to run the user's code, and return the socket to its parent.

    That socket was standard input. It is moved away, so that the user's reads find nothing, and
    their prints go to the log.
    """
    continue_under_reaper()
    become_child(runs_user_code=True)
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return channel


def continue_under_reaper() -> None:
    """Fork, and return only in the child.

    The parent stays behind as the reaper. It adopts every descendant that loses its parent, kills
    them all once the child has ended, and exits with the child's status.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [END, signal.SIGTERM, signal.SIGINT])
    adopt_orphans()
    on_parent_death(END)
    if not (child := os.fork()):
        on_parent_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return
    status = 0
    try:
        os.closerange(0, 4096)  # or the other ends would never see them close
        signal.signal(END, lambda *_: os.kill(child, signal.SIGKILL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [END])
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)) and ended.si_pid != child:
            os.waitpid(ended.si_pid, 0)
        signal.signal(END, signal.SIG_IGN)  # before its pid is free again
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(ChildProcessError):  # none is left
            while True:
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    kill_descendants(os.getpid())
                    os.wait()
    finally:
        os._exit(status if status >= 0 else 128 - status)

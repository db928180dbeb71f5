"""Decides when another restart is pointless, and which of several failures to show."""

from collections.abc import Iterable, Sequence

from ...protocol.run.attempt import Failure

_CAUSES_FIRST = ("fatal", "room", "memory", "raised", "killed", "peer")


def likeliest_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """Return the failure that most likely caused the others."""
    present = [failure for failure in failures if failure]
    return min(present, key=lambda failure: _CAUSES_FIRST.index(failure.kind), default=None)


def reason_to_give_up(since_progress: Sequence[Failure | None], max_restarts: int) -> str | None:
    """Return why a process should not be started again, or None if it should.

    `since_progress` has an entry for each start, which is None if it ended without an error.
    """
    # Running out of memory does not count: each time the plan gets leaner, until none is left.
    since_progress = [each for each in since_progress if not each or each.kind != "memory"]
    failures = [failure for failure in since_progress if failure]
    if failures and failures[-1].kind == "fatal":
        return failures[-1].message
    if len(failures) > 1 and _is_same_exception(*failures[-2:]):
        return failures[-1].message
    if len(since_progress) <= max_restarts:
        return None
    cause = (
        f"The last error: {failures[-1].message}"
        if failures
        else "Each job ended before a checkpoint. Is cluster.time long enough?"
    )
    return f"no progress after {max_restarts} restarts (cluster.max_restarts). {cause}"


def _is_same_exception(first: Failure, second: Failure) -> bool:
    same_text = first.message.splitlines()[-1] == second.message.splitlines()[-1]
    return first.kind == second.kind == "raised" and first.step == second.step and same_text

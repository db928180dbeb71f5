"""Describes each node of a run for the user: its host, its roles, and how it is doing."""

from dataclasses import dataclass

from ..protocol.exchange.heartbeats import Heartbeat, HeartbeatMonitor, node_name
from ..protocol.run.directory import Run
from ..protocol.run.submission import Submission
from .backends.base import JobStatus
from .plan.placement import NodePlan, Plan, make_extra_plan, make_plan


@dataclass(frozen=True)
class NodeReport:
    """One entry of `nodes` in the output of `status --json`."""

    name: str
    host: str | None
    roles: list[str]
    ranks: int
    workers: int
    state: str
    """`pending`, `starting`, `ready`, `silent`, `failed` or `ended`."""
    job_id: str | None
    reason: str | None


def describe_nodes(
    run: Run, submission: Submission, state: JobStatus, extras: dict[int, JobStatus]
) -> list[NodeReport]:
    """Describe the main job's nodes, and then the extra nodes that are alive or have failed."""
    beats = _heartbeats(run, submission, state)
    nodes = [
        _node(node_name(index), plan, state, beats)
        for index, plan in enumerate(placement(run, submission).nodes)
    ]
    for index, job in extras.items():
        if job.state in ("pending", "running", "failed"):
            (plan,) = extra_placement(submission.extra(index)).nodes
            nodes.append(_node(node_name(index, extra=True), plan, job, beats, job.error))
    return nodes


def placement(run: Run, submission: Submission) -> Plan:
    """Return the main job's plan, with the workers that its memory plan chose, if it has one."""
    plan, memory = make_plan(submission.config), run.memory_plan(submission)
    return plan.with_tensor_parallel(memory.tensor_parallel) if memory else plan


def extra_placement(job: Submission) -> Plan:
    """Return the same for an extra rollout node's job."""
    plan, memory = make_extra_plan(job.config), job.memory_plan()
    return plan.with_tensor_parallel(memory.tensor_parallel) if memory else plan


def describe_memory(run: Run, submission: Submission) -> dict[str, str]:
    """Return each role's memory plan in words, or nothing on CPUs or on unknown GPUs."""
    plan = run.memory_plan(submission)
    if plan is None or plan.gpu_bytes is None:
        return {}
    roles = {"trainer": plan.trainer, "rollout": plan.worker}
    words = {role: chosen.describe() for role, chosen in roles.items() if chosen}
    # A node's workers go to a leaner plan without waiting for the next attempt.
    for shortage in submission.shortages():
        is_current = not plan.shares_gpus or shortage.attempt == run.highest_attempt()
        if shortage.role == "rollout" and shortage.next_plan and is_current:
            words["rollout"] = shortage.next_plan
    return words


def _heartbeats(run: Run, submission: Submission, state: JobStatus) -> dict[str, Heartbeat]:
    """Return the newest attempt's heartbeats, unless the job has been requeued since."""
    attempt, monitor = run.attempt(run.highest_attempt()), HeartbeatMonitor(0)
    record = attempt.record()
    if record is None or record.submission != submission.number or state.state == "pending":
        return {}
    if state.launch in (None, record.launch):
        monitor.poll(attempt)
    return monitor.latest


def _node(
    name: str,
    plan: NodePlan,
    job: JobStatus,
    beats: dict[str, Heartbeat],
    error: str | None = None,
) -> NodeReport:
    beat = None if job.state == "pending" else beats.get(name)
    first = beats.get(node_name(0))
    are_ranks_up = not plan.ranks or (first and first.is_training)
    if beat and (failure := beat.trainer_failure or beat.worker_failure):
        error = failure.message
    if job.state == "pending":
        state = "pending"
    elif error:
        state = "failed"
    elif job.state != "running":
        state = "ended"
    elif first and name in first.silent:
        state = "silent"
    elif beat and are_ranks_up and (plan.assists or len(beat.ready) >= len(plan.workers)):
        state = "ready"
    else:
        state = "starting"
    workers = max(0 if plan.assists else len(plan.workers), beat.workers if beat else 0)
    reason = job.reason if state == "pending" else error
    return NodeReport(
        name,
        beat.host if beat else None,
        plan.roles,
        plan.ranks,
        workers,
        state,
        job.job_id,
        reason,
    )

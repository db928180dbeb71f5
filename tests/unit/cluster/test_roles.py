"""How an agent treats a worker that has failed."""

import pytest

from slurmrl.cluster.node.roles import Workers
from slurmrl.config.schema import Cluster
from slurmrl.protocol.run.attempt import Failure


@pytest.fixture
def workers(tmp_path):
    return Workers("worker", ["first", "second"], tmp_path, Cluster(max_restarts=1), None)


def test_a_worker_is_restarted_until_it_has_failed_too_often(workers):
    first, second = workers.children
    first.check = lambda: Failure("it was killed", "killed")
    assert workers.check() is None and workers.to_start() == [(0, first), (1, second)]
    assert workers.check() is None and workers.to_start() == [(1, second)]
    assert workers.count == 1 and "no progress after 1 restarts" in workers.failure.message


def test_running_out_of_memory_is_left_to_the_agent_and_is_no_restart(workers):
    second, failure = workers.children[1], Failure("it ran out", "memory")
    second.check = lambda: failure
    assert [workers.check() for _ in range(3)] == [(second, failure) for _ in range(3)]
    assert (workers.count, workers.failure) == (2, None)
    workers.replace(["leaner"])
    assert [(index, child.name) for index, child in workers.to_start()] == [(0, "leaner")]

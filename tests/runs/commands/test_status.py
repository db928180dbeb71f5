"""`status` and `logs` on a finished local run."""

import re
import socket


def test_status_shows_progress_and_each_node(trained):
    text = trained.call("status", "run").stdout
    assert "12 of 12 (100%)" in text and "time_left" not in text
    assert re.search(r"nodes +node0 +\S+ +trainer x1, rollout x1 +ended", text)
    (node,) = trained.status()["nodes"]
    assert (node["host"], node["roles"]) == (socket.gethostname(), ["trainer", "rollout"])


def test_logs_are_chosen_by_role_and_node(trained):
    def sources(*options):
        lines = trained.call("logs", "run", *options).stdout.splitlines()
        return {line.partition("]")[0][1:] for line in lines}

    assert sources("--role", "trainer") == {"trainer-node0-0"}
    assert sources("--role", "rollout", "--node", "0") == {"rollout-node0-0"}
    assert sources("--node", socket.gethostname()) == {"trainer-node0-0", "rollout-node0-0"}
    assert sources("--role", "job") == sources() - sources("--node", "node0") != set()
    refusal = trained.call("logs", "run", "--node", "7", expect=2).stderr
    assert "no log matches --node 7" in refusal and "--role trainer --node node0" in refusal


def test_a_run_directory_is_never_overwritten(trained):
    assert "already holds a run" in trained.call("config.yaml", expect=2).stderr
    assert "is not a run directory" in trained.call("status", ".", expect=2).stderr
    assert "Did you mean 'status'?" in trained.call("stauts", expect=2).stderr

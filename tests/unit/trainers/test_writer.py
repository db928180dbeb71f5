"""The deadline of a background write, on a simulated clock."""

from types import SimpleNamespace

import pytest
import torch
from simulation import Deferred

from slurmrl.trainers.state import writer
from slurmrl.trainers.state.writer import StateWriter, WriteQueue


def test_slow_writes_may_take_any_time_while_a_stuck_one_may_not(tmp_path, monkeypatch):
    clock, disk = SimpleNamespace(now=0), Deferred()
    monkeypatch.setattr(writer, "awake_time", lambda: clock.now)
    queues = WriteQueue(), WriteQueue(thread=disk)
    saving = StateWriter(torch.device("cpu"), 1 << 40, queues=queues, patience=10)
    files = [(f"-{number}", {"w": torch.ones(2)}) for number in range(4)]
    saving.compare(files, wants_delta=False)
    saving.write_copy(tmp_path / "ahead")
    saving.write_checkpoint(tmp_path / "slow", files)
    while disk.queue:
        clock.now += 9
        assert saving.finished(tmp_path / "slow") is None
        disk.run_one()
    assert len(saving.finished(tmp_path / "slow")) == 4

    clock.now += 100
    saving.write_checkpoint(tmp_path / "stuck", files)
    assert saving.finished(tmp_path / "stuck") is None
    clock.now += 11
    with pytest.raises(TimeoutError, match="stuck at one file for 10 s"):
        saving.finished(tmp_path / "stuck")

"""Real local runs in which a role runs out of memory. On CPUs that takes an injected fault."""

import pytest
import tiny

# The last rank, in its forward pass, whenever a micro-batch may be larger than the file says.
TRAINER = """
import os, sys
if "RANK" in os.environ and int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
    import torch
    from slurmrl.trainers.text.learner import TextLearner

    def loss(self, batch, divisor, loss=TextLearner._loss):
        if batch and self.token_budget > int(open("room").read()):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return loss(self, batch, divisor)

    TextLearner._loss = loss
"""
# As under tensor parallelism, only the log says why.
WORKER = """
import sys
if "slurmrl.rollout.main" in sys.orig_argv:
    from slurmrl.rollout.worker import Worker

    def generate(self, seconds, generate=Worker.generate):
        if self.process.assignment.memory.worker.gpu_bytes > int(open("worker_room").read()):
            print("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
            raise RuntimeError("Worker failed")
        generate(self, seconds)

    Worker.generate = generate
"""
PLANNED = ["trainer.micro_batch_tokens=null", "checkpoint.every_steps=100", "data.eval=null"]
PLANNED += ["rollout.max_new_tokens=64", "cluster.max_restarts=0"]


def leave(project, name, room):
    (project.folder / name).write_text(str(room))


def test_ranks_save_go_leaner_and_stop_with_their_checkpoint_when_no_plan_is_left(project):
    project.inject(TRAINER)
    leave(project, "room", 10**9)
    arguments = [*project.add_gate(4), *PLANNED, "trainer.cpu_ranks=2", "trainer.zero_stage=2"]
    arguments += ["trainer.offload_optimizer=false", "trainer.activation_checkpointing=false"]
    # Each leaner plan costs a restart. A micro-batch must hold a whole sequence, so a limit this
    # high leaves room for only one plan below the first.
    model = tiny.make_model(project.folder / "long", max_position_embeddings=8192)
    arguments += ["rollout.sleep=false", f"model.path={model}", "rollout.max_new_tokens=7400"]
    with project.start(*arguments) as command:
        project.allow(1)
        leave(project, "room", 8191)
        project.allow(2, after_attempt=1)
        leave(project, "room", 0)
        project.allow(4, wait=False)
    status = project.status()
    assert (command.returncode, status["state"], status["checkpoint_step"]) == (1, "failed", 2)
    assert [row["attempt"] for row in project.steps()] == [1, 2]  # no step was lost or repeated
    tried = [each.record().memory.trainer.micro_batch_tokens for each in project.run.attempts()]
    assert len(tried) > 1 and tried == sorted(set(tried), reverse=True)
    assert status["notes"][0].startswith("attempt 1: the trainer ran out of GPU memory with ZeRO-2")
    assert status["notes"][-1].endswith("It had no leaner plan.")
    assert "would make it fit: trainer." in status["error"]

    leave(project, "room", 10**9)
    project.call("resume", "run")
    project.assert_each_prompt_trained_once(4)


@pytest.mark.full
def test_a_worker_goes_leaner_beside_the_same_trainer_and_a_resume_remembers_it(project, vllm):
    project.inject(WORKER)
    leave(project, "worker_room", 10**15)
    with project.start(*project.add_gate(4), *PLANNED, "rollout.engine=vllm"):
        project.allow(1)
        first = project.run.attempt(1).record().memory.worker
        leave(project, "worker_room", first.gpu_bytes - 1)
        project.allow(3)
        project.call("stop", "run")
    (note,) = project.status()["notes"]
    assert "a worker on node0 ran out of GPU memory" in note and "It went on with" in note
    project.allow(4, wait=False)
    project.call("resume", "run")
    assert project.status()["notes"] == [note]
    assert [row["attempt"] for row in project.steps()] == [1, 1, 1, 2]
    project.assert_each_prompt_trained_once(4)

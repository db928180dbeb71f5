"""A user's folder in which a tiny robot policy plays `scripts/steered_robot.py`."""

import shutil

from harness import SUPPORT

from . import make_policy

CONFIG = """
run_dir: run
model: {path: policy}
data: {train: {tasks: [chance], initial_states: 24}}
robot: {simulator: 'steered_robot.py:make', simulators: 1, max_steps: 6, micro_batch: 3}
rollout: {group_size: 4}
trainer: {steps: 2, prompts_per_step: 4, lr: 1e-3, dtype: float32}
tracking: {samples: all}
cluster: {backend: local, gpus_per_node: 0}
"""


def steer(project, policy="small_flow"):
    make_policy(project.folder / "policy", policy)
    shutil.copy(SUPPORT / "scripts/steered_robot.py", project.folder)
    (project.folder / "config.yaml").write_text(CONFIG)
    return project

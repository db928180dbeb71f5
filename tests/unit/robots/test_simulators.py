"""Simulators, in this process and in a pool of their own."""

import os
import signal
import site
import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from scripts import faulty_robot
from slurmrl.config.errors import BadInput
from slurmrl.episodes.simulators.base import ENVIRONMENT_STATE, IMAGE, STATE, Unplayable
from slurmrl.episodes.simulators.pool import Breakdown, SimulatorPool
from slurmrl.episodes.simulators.simulation import Scene, Simulation

ARM = {STATE: (4,), ENVIRONMENT_STATE: (35,)}
RENDERED = "observation.images.render"


def point(notes, observed=None, **others):
    factory = f"{faulty_robot.__file__}:make"
    return Scene(factory, observed or {STATE: (2,)}, {"notes": str(notes)}, 20, **others)


def noted(file):
    return file.read_text().split() if file.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def take(pool, count):
    taken = {}
    wait_for(lambda: taken.update(pool.take(0.01)) or len(taken) >= count)
    return taken


def trajectory(simulation, task, initial_state):
    moments = [simulation.reset(task, initial_state)]
    moments.append(simulation.step(np.random.default_rng(0).uniform(-1, 1, (3, 4))))
    return np.concatenate([array for each in moments for array in each.observation.values()])


def check_initial_states(tasks):
    with closing(Simulation(Scene("metaworld", ARM))) as simulation:
        for task in tasks or __import__("metaworld").ALL_V3_ENVIRONMENTS:
            first, *others, again = (trajectory(simulation, task, n) for n in (7, 8, 1007, 7))
            assert np.array_equal(first, again), task
            assert not any(np.allclose(first[:39], other[:39]) for other in others), task


def test_an_initial_state_is_its_own_and_follows_from_no_earlier_episode():
    check_initial_states(["reach-v3", "basketball-v3"])


@pytest.mark.full
def test_the_same_holds_for_all_of_meta_worlds_tasks():
    check_initial_states(None)


@pytest.mark.filterwarnings("ignore:Constant")
def test_meta_worlds_expert_reaches_the_goal_that_it_observes():
    with closing(Simulation(Scene("metaworld", ARM))) as simulation:
        from metaworld.policies import ENV_POLICY_MAP

        goals = {
            simulation.reset("reach-v3", n).observation[ENVIRONMENT_STATE][-1] for n in range(60)
        }
        assert len(goals) == 60  # its own benchmarks have 50
        moment, expert = simulation.reset("reach-v3", 0), ENV_POLICY_MAP["reach-v3"]()
        drawn = simulation._simulator._env.data.site("goal").xpos  # in the first frame
        np.testing.assert_allclose(drawn, moment.observation[ENVIRONMENT_STATE][-3:], atol=1e-6)
        while not moment.is_over:
            seen = np.concatenate([*moment.observation.values()])
            moment = simulation.step(expert.get_action(seen)[None])
        assert moment.success and not moment.truncated


def test_every_process_shows_the_same_frame_for_a_row_without_a_display(monkeypatch):
    for name in ("DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    scene = Scene("metaworld", ARM | {IMAGE: (96, 128, 3)}, {"effects": False}, max_steps=1)
    with closing(SimulatorPool(scene, 2, 60)) as pool:
        pool.reset("a", "reach-v3", 1)
        pool.reset("b", "reach-v3", 2)
        first = take(pool, 2)
        pool.step("b", np.zeros((1, 4)))
        assert take(pool, 1)["b"].is_over
        pool.reset("c", "reach-v3", 1)
        a, b, c = (m.observation for m in (first["a"], first["b"], take(pool, 1)["c"]))
    assert all(np.array_equal(a[key], c[key]) for key in a)
    assert a[IMAGE].shape == (96, 128, 3) and a[IMAGE].std() > 10
    assert not np.array_equal(a[IMAGE], b[IMAGE])


def test_a_chunk_stops_where_its_episode_ends_and_only_what_is_seen_is_rendered(tmp_path):
    simulation = Simulation(point(tmp_path, {STATE: (2,), RENDERED: (8, 8, 3)}))
    assert simulation.reset("sixth", 0).observation[RENDERED].shape == (8, 8, 3)
    going, ended = (simulation.step(np.zeros((4, 1))) for _ in range(2))
    assert (going.steps, going.is_over, going.observation[STATE][1]) == (4, False, 4)
    assert (ended.steps, ended.success, ended.truncated, ended.observation) == (2, True, False, {})
    assert len(noted(tmp_path / "frames")) == 2
    simulation.reset("never", 0, frames=6)
    cut = simulation.step(np.zeros((50, 1)))
    assert (cut.steps, cut.success, cut.truncated, cut.observation[STATE][1]) == (
        20,
        False,
        True,
        20,
    )
    assert cut.film[:, 0, 0, 0].tolist() == [0, 32, 64, 96, 128, 160]


def test_a_policy_without_cameras_plays_where_nothing_can_be_filmed(tmp_path, capsys):
    simulation = Simulation(point(tmp_path))
    simulation.reset("blind", 0, frames=6)
    moment = simulation.step(np.ones((4, 1)))
    assert moment.success and moment.film is None
    assert "blind cannot be filmed: there is no renderer" in capsys.readouterr().err


def test_a_gymnasium_environment_without_a_verdict_succeeds_by_its_return():
    def play(task, size, actions, limit=None, **args):
        simulation = Simulation(Scene("gymnasium", {STATE: (size,)}, args, limit))
        simulation.reset(task, 0)
        return simulation.step(actions)

    push_right = np.tile([0.0, 1.0], (100, 1))
    fallen = play("CartPole-v1", 4, push_right)
    assert fallen.is_over and not fallen.success and not fallen.truncated
    assert play("CartPole-v1", 4, push_right, success_return=5)[2:4] == (5, True)
    still = np.zeros((300, 1))
    assert play("Pendulum-v1", 3, still, success_return=-5000)[2:4] == (200, True)
    assert play("Pendulum-v1", 3, still, success_return=-100)[2:4] == (200, False)
    with pytest.raises(Unplayable, match=r"robot\.simulator_args\.success_return"):
        play("Pendulum-v1", 3, still, limit=50)


def test_cameras_can_be_renamed_and_a_policy_may_do_with_some(tmp_path):
    observed = {"observation.images.a": (8, 8, 3), "observation.images.b": (8, 8, 3)}
    sources = {"observation.images.a": RENDERED}
    scene = point(tmp_path, observed, sources=sources, needs_every_camera=False)
    assert [*Simulation(scene).reset("fine", 0).observation] == ["observation.images.a"]
    with pytest.raises(Unplayable, match=r"reads observation\.images\.b, but fine has only"):
        Simulation(point(tmp_path, observed, sources=sources)).reset("fine", 0)
    with pytest.raises(Unplayable, match=r"reads observation\.images\.a"):
        Simulation(point(tmp_path, observed, needs_every_camera=False)).reset("fine", 0)


@pytest.mark.parametrize(
    ("scene", "task", "message"),
    [
        (Scene("metawrld", ARM), "", "nor one of: gymnasium, .*metaworld"),
        (Scene("metaworld", ARM), "reach", "no task 'reach'.*reach-v3"),
        (Scene("gymnasium", {}), "Pendulun-v1", "Did you mean: `Pendulum`"),
        (Scene("gymnasium", {}, {"gravity": 1}), "Pendulum-v1", "simulator_args.*'gravity'"),
        (Scene("gymnasium", {STATE: (4,)}), "Pendulum-v1", "has 4 numbers, but .* has 3"),
        (Scene(f"{faulty_robot.__file__}:mak", {}), "", "no function 'mak'"),
    ],
)
def test_what_no_other_try_would_mend_is_bad_input(scene, task, message):
    with pytest.raises(BadInput, match=message), closing(SimulatorPool(scene, 1, 60)) as pool:
        pool.survey("key", task)


def test_a_simulator_that_breaks_down_costs_only_its_episode(tmp_path):
    causes = {"raise": "the arm fell off", "die": "died", "diverge": "not finite", "hang": "=2"}
    with closing(SimulatorPool(point(tmp_path), 5, timeout=2)) as pool:
        for task in (*causes, "fine"):
            pool.reset(task, task, 0)
        assert len(take(pool, 5)) == 5 and pool.free == 0
        for task in (*causes, "fine"):
            pool.step(task, np.zeros((3, 1)))
        taken = take(pool, 5)
        assert [*taken][-1] == "hang" and pool.free == 4
        for task, cause in causes.items():
            assert isinstance(taken[task], Breakdown) and cause in taken[task].cause
        wait_for(lambda: sum(psutil.pid_exists(int(n)) for n in noted(tmp_path / "resets")) == 1)
        pool.step("fine", np.ones((3, 1)))
        pool.reset("next", "fine", 0)
        taken = take(pool, 2)
        assert taken["fine"].success and not taken["next"].is_over


def test_a_simulator_outlasts_slurms_warning_and_an_abort_but_its_answer_does_not(tmp_path):
    with closing(SimulatorPool(point(tmp_path), 1, 60)) as pool:
        pool.reset("old", "fine", 0)
        take(pool, 1)
        os.kill(int(noted(tmp_path / "resets")[0]), signal.SIGTERM)
        pool.step("old", np.zeros((3, 1)))
        pool.abort()
        wait_for(lambda: pool.take(0.01) == [] and pool.free)
        pool.reset("new", "fine", 0)
        assert [*take(pool, 1)] == ["new"]
    assert len(set(noted(tmp_path / "resets"))) == 1


WORKER = """
import sys, numpy
from slurmrl.episodes.simulators.pool import SimulatorPool, Scene
pool = SimulatorPool(Scene(sys.argv[1], {}, {"notes": sys.argv[2]}, 9), 2, 600)
pool.reset("idle", "fine", 0)
pool.reset("busy", "hang", 0)
while True:
    if "busy" in dict(pool.take(1)):
        pool.step("busy", numpy.zeros((3, 1)))
"""


@pytest.mark.parametrize("is_loading", [False, True])
def test_no_process_outlives_a_worker_that_is_killed(tmp_path, is_loading):
    slow = tmp_path / "slow.py"
    slow.write_text(f"import time\nopen({str(tmp_path / 'hangs')!r}, 'w').close()\ntime.sleep(600)")
    factory = f"{slow if is_loading else faulty_robot.__file__}:make"
    with subprocess.Popen([sys.executable, "-c", WORKER, factory, tmp_path]) as worker:
        try:
            wait_for((tmp_path / "hangs").exists)
            started = psutil.Process(worker.pid).children(recursive=True)
        finally:
            worker.kill()
    assert len(started) == (1 if is_loading else 6)

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, started)))


def test_a_simulators_python_needs_no_slurmrl(tmp_path):
    python = tmp_path / "python"  # without the site module, which finds an editable install
    packages = site.getsitepackages()[0]
    python.write_text(f'#!/bin/sh\nPYTHONPATH={packages} exec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    assert subprocess.run([python, "-c", "import slurmrl.config"], capture_output=True).returncode
    with closing(SimulatorPool(point(tmp_path), 1, 60, str(python))) as pool:
        assert pool.survey("key", "fine").action_size == 1
    with pytest.raises(BadInput, match=r"robot\.simulator_python: there is no program"):
        SimulatorPool(point(tmp_path), 1, 60, "/no/python")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "tasks", "state", "camera", "actions"),
    [
        ("metaworld", ("push-v3", "door-open-v3"), 4, "corner", 4),
        ("gymnasium", ("Reacher-v5", "Pusher-v5"), None, "render", 2),
        ("libero", ("libero_spatial/0", "libero_10/3"), 8, "image2", 7),
        ("maniskill", ("PickCube-v1", "PegInsertionSide-v1"), 9, "base_camera", 8),
    ],
)
def test_an_episode_repeats_after_other_episodes_and_tasks(name, tasks, state, camera, actions):
    """LIBERO_PYTHON and MANISKILL_PYTHON name the Pythons that have those."""
    python = os.environ.get(variable := f"{name.upper()}_PYTHON")
    if name in ("libero", "maniskill") and not python:
        pytest.skip(f"needs {variable}")
    observed = {f"observation.images.{camera}": (128, 128, 3)} | (
        {STATE: (state,)} if state else {}
    )
    with closing(SimulatorPool(Scene(name, observed, max_steps=8), 1, 600, python)) as pool:

        def play(initial_state):
            pool.reset("key", tasks[0], initial_state)
            first = take(pool, 1)["key"]
            pool.step("key", np.random.default_rng(0).uniform(-1, 1, (8, actions)).astype("f4"))
            moments = first, take(pool, 1)["key"]
            return np.concatenate([a.ravel() for m in moments for a in m.observation.values()])

        first, other, again = play(3), play(4), play(3)
        pool.reset("key", tasks[1], 0)
        assert not take(pool, 1)["key"].is_over
        pool.abort()
        assert np.array_equal(first, again) and np.array_equal(first, play(3))
        assert not np.array_equal(first, other)


@pytest.mark.full
def test_large_frames_arrive_whole_even_if_the_worker_comes_late(tmp_path):
    with closing(SimulatorPool(point(tmp_path, {RENDERED: (900, 900, 3)}), 1, 1.5)) as pool:
        pool.reset("key", "fine", 0)
        take(pool, 1)
        pool.step("key", np.zeros((3, 1)))
        time.sleep(1.6)
        assert np.array_equal(
            take(pool, 1)["key"].observation[RENDERED], np.full((900, 900, 3), 24)
        )


def test_an_episode_that_reaches_a_dying_guest_begins_in_the_next(tmp_path):
    with closing(SimulatorPool(point(tmp_path), 1, 60)) as pool:
        guest = pool._guest._process
        guest.send_signal(signal.SIGSTOP)  # so that it takes the request, and never serves it
        threading.Timer(0.2, guest.kill).start()
        pool.reset("key", "fine", 0)
        assert not isinstance(take(pool, 1)["key"], Breakdown)

"""What a report finds and leaves out, and its file. tests/runs/report has its page in a browser."""

import os
import random
import stat

import pytest
from reports import add_attempt, blank_run

from slurmrl.api.study.report import report
from slurmrl.config.errors import BadInput
from slurmrl.tracking.report import page
from slurmrl.tracking.report.curves import MOST_POINTS, drawable
from slurmrl.tracking.report.findings import find_trouble
from slurmrl.tracking.report.groups import shares, spread


def flagged(seed=0, steps=200, **shapes):
    """Each shape gives a metric's value from the run's progress, which goes from 0 to 1."""
    noise, curves = random.Random(seed), {}
    for name, shape in shapes.items():
        every, scatter = (steps // 10, 0.01) if name.startswith("eval_") else (1, 0.08)
        points = range(0, steps + 1, every)
        curves[name] = [(s, shape(s / steps) + noise.gauss(0, scatter)) for s in points]
    return [finding.metrics[0] for finding in find_trouble(curves)]


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"entropy": lambda t: 1.1 - t}, ["entropy"]),
        ({"entropy": lambda t: 1 - t / 2}, []),
        ({"truncated_share": lambda t: 0.1 + 0.4 * t}, ["truncated_share"]),
        ({"truncated_share": lambda t: abs(t - 0.6)}, ["truncated_share"]),
        ({"truncated_share": lambda t: 0.9 - 0.4 * t}, []),
        ({"reward": lambda t: t, "eval_reward": lambda t: 0.3}, ["reward"]),
        ({"reward": lambda t: t, "eval_reward": lambda t: min(t, 0.4)}, ["reward"]),
        ({"reward": lambda t: t, "eval_reward": lambda t: t / 2}, []),
        ({"reward": lambda t: 0.9 * t, "eval_reward": lambda t: min(3 * t, 1)}, []),
        ({"reward": lambda t: t}, []),
        ({"loss": lambda t: 2 - t, "eval_loss": lambda t: 1.7 + abs(t - 0.3)}, ["loss"]),
        ({"loss": lambda t: 2 - t, "eval_loss": lambda t: 2.1 - t}, []),
    ],
)
def test_a_trend_is_named_only_if_it_is_a_bad_one(shapes, expected):
    assert flagged(**shapes) == expected


@pytest.mark.parametrize("steps", [12, 50, 300])
def test_noise_alone_is_rarely_named(steps):
    flat = dict.fromkeys(("entropy", "truncated_share", "reward", "eval_reward"), lambda t: 0.3)
    assert sum(bool(flagged(seed, steps, **flat)) for seed in range(200)) <= 4


def test_a_long_curve_is_averaged_and_keeps_its_last_value():
    drawn = drawable("x", [(step, step) for step in range(1, 3 * MOST_POINTS + 1)])
    assert len(drawn["points"]) == MOST_POINTS
    assert (drawn["points"][0], drawn["last"]) == ((3, 2), 3 * MOST_POINTS)


def test_thinning_keeps_to_the_limit_and_to_the_whole_run():
    sizes = [1 + position for position in range(1000)]
    kept = sorted(spread(sizes, 50_000))
    assert 45_000 < sum(sizes[position] for position in kept) <= 50_000
    assert kept[0] < 20 and kept[-1] == 999
    assert len(spread(sizes, sum(sizes))) == 1000 and not spread([7], 6)
    assert shares([500, 10, 900], 310) == [150, 10, 150]


@pytest.fixture
def run(tmp_path):
    usual = os.umask(0o022)
    run = blank_run(tmp_path / "run")
    add_attempt(run, [{"reward": 0.5}])
    for path in (run.root, *run.root.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    yield run
    os.umask(usual)


@pytest.mark.parametrize(
    ("closed", "mode", "expected"),
    [(".", 0o755, 0o644), (".", 0o750, 0o640), (".", 0o700, 0o600), ("data", 0o700, 0o600)],
)
def test_the_file_is_as_private_as_its_most_private_run(run, tmp_path, closed, mode, expected):
    public = blank_run(tmp_path / "public")
    for path in (public.root, public.data, public.data / "rows.jsonl"):
        path.chmod(0o755)
    (run.root / closed).chmod(mode)
    for place in (tmp_path, run.root):
        written = report([public, run], place / "report.html")
        assert stat.S_IMODE(written.path.stat().st_mode) == expected
    assert os.umask(0o022) == 0o022


def test_a_report_that_fails_leaves_the_earlier_one(run, tmp_path, monkeypatch):
    def fill_disk(_):
        raise OSError(28, "No space left on device")

    path = report([run], tmp_path / "report.html").path
    earlier = path.read_bytes()
    add_attempt(run, [{"reward": 1}], history=[[1, 1]])
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"report\.html"):
        patch.setattr(page, "thumbnails", fill_disk)
        report([run], path)
    assert path.read_bytes() == earlier
    assert sorted(os.listdir(tmp_path)) == ["report.html", "run"]
    assert report([run], path).path.read_bytes() != earlier


@pytest.mark.parametrize(
    ("name", "message"),
    [("run", "is a folder"), ("none/r.html", "no folder"), ("run/config.yaml", "is not a report")],
)
def test_a_bad_output_is_refused(run, tmp_path, name, message):
    with pytest.raises(BadInput, match=message):
        report([run], tmp_path / name)

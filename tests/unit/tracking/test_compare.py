"""What `compare` makes of run directories. They are copies of release 1's, with logs rewritten."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml
from harness import SUPPORT

from slurmrl.api.study.compare import compare
from slurmrl.cli.study.compare import compare as command
from slurmrl.config.errors import BadInput
from slurmrl.data.store import Row, Summary, Writer
from slurmrl.protocol.run.attempt import AttemptRecord, Start
from slurmrl.protocol.run.directory import Run
from slurmrl.tracking.log import append

LOW = [0, 1, 0, 1, 0, 0, 1, 0]
HIGH = [reward + 1 + row / 100 for row, reward in enumerate(LOW)]
GAIN = pytest.approx(1.035)
OTHER = {"trainer.lr": 0.5}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    shutil.unpack_archive(SUPPORT / "releases/format-1.tar.xz", folder, filter="data")
    return Run(folder / "run")


@pytest.fixture
def make(old, tmp_path):
    def make(evaluations, settings=(), prompts=range(8), sets=None):
        run = Run(tmp_path / f"run{len(list(tmp_path.iterdir()))}")
        unneeded = shutil.ignore_patterns("*.safetensors", "metrics.jsonl")
        shutil.copytree(old.root, run.root, ignore=unneeded)
        configure(run.submission(1), dict(settings))
        writer = Writer(run.data)
        for prompt in prompts:
            writer.add(Row(f"say {prompt}", columns={"prompt": f"say {prompt}"}))
        writer.write_split("eval", range(len(prompts)))
        writer.file.close()
        summary = Summary.read(run.data)
        summary.eval_sets = sets or [("eval", len(prompts))]
        summary.write(run.data)
        log(run.attempt(1), evaluations)
        return run

    return make


def configure(submission, settings):
    config = yaml.safe_load(submission.config_path.read_text())
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    submission.config_path.write_text(yaml.safe_dump(config))


def log(attempt, evaluations):
    for step, rewards in evaluations.items():
        scored = [reward for reward in rewards if reward is not None]
        row = {"step": step, "attempt": attempt.number}
        append(attempt.evaluations, [{"step": step, "rewards": rewards}])
        append(attempt.metrics, [row | {"loss": 0}, row | {"eval_reward": sum(scored) / 8}])


def notes(report):
    return " ".join(report["notes"])


def test_seeds_are_grouped_whatever_their_site_and_a_repeated_seed_counts_once(make):
    elsewhere = {"seed": 1, "name": "b", "cluster.partition": "p", "tracking.samples": 2}
    runs = [make({4: LOW}), make({4: LOW}, elsewhere), make({4: LOW}), make({4: HIGH}, OTHER)]
    reports = compare([*runs, runs[0]])
    assert [(r["group"], r["counted"]) for r in reports] == [(1, 1), (1, 1), (1, 0), (2, 1)]
    assert reports[3]["settings"] == OTHER and "the seed of" in notes(reports[2])
    (difference,) = reports[3]["differences"]
    assert (difference["mean"], difference["seeds"], difference["differs"]) == (GAIN, [2, 1], True)


def test_prompts_are_paired_by_content_and_only_where_both_have_a_reward(make):
    shuffled = make({4: HIGH[::-1]}, OTHER, prompts=range(7, -1, -1))
    partly = make({4: [None, *HIGH[5:], 9, 9, 9, 9]}, prompts=range(4, 12))
    apart = make({4: HIGH}, prompts=range(20, 28))
    _, shuffled, partly, apart = compare([make({4: LOW}), shuffled, partly, apart])
    assert shuffled["differences"][0]["low"] > 1
    assert partly["differences"][0]["mean"] == pytest.approx(1.06)
    assert "Only 3 of 12" in notes(partly)
    assert apart["differences"] == [] and "cannot be paired" in notes(apart)


def test_each_set_gets_an_interval_and_its_name_stays_on_one_line(make, capsys):
    sets = [("easy", 4), ("ha\nrd", 4)]
    runs = [make({4: LOW}, sets=sets), make({4: HIGH[:4] + LOW[:3:-1]}, OTHER, sets=sets)]
    found = compare(runs)[1]["differences"]
    assert [(d["eval_set"], d["differs"]) for d in found[1:]] == [("easy", 1), ("ha\nrd", 0)]
    assert found[0]["level"] == pytest.approx(1 - 0.05 / 3)
    command([run.root for run in runs])
    output = capsys.readouterr().out
    assert r"on ha\nrd" in output and "The 3 intervals" in output
    assert "covers only the prompts' noise" in output


def test_an_unfinished_run_takes_all_back_to_a_shared_step_unless_it_never_trained(make):
    whole, half = make({0: LOW, 2: LOW, 4: HIGH}), make({0: LOW, 2: HIGH}, OTHER)
    reports = compare([whole, half, make({0: LOW}, {"seed": 1}), make({}, {"seed": 2})])
    assert [r["eval_step"] for r in reports] == [2, 2, 0, None]
    assert [r["counted"] for r in reports] == [True, True, False, False]
    assert reports[1]["differences"][0]["mean"] == GAIN and "Taken at step 2" in notes(reports[0])
    assert "share no evaluated step" in notes(compare([half, make({0: LOW, 3: LOW})])[0])


def test_finished_runs_count_at_their_ends_or_at_the_step_that_is_asked_for(make):
    runs = [make({4: LOW}), make({4: LOW, 8: HIGH}, {"trainer.steps": 8})]
    longer = compare(runs)[1]
    assert longer["differences"][0]["mean"] == GAIN and "different steps" in notes(longer)
    assert compare(runs, step=4)[1]["differences"][0]["mean"] == 0
    with pytest.raises(BadInput, match=r"step 5. They have: \[4, 8\]"):
        compare(runs, step=5)


def test_a_rewind_drops_evaluations_and_keeps_the_settings_of_surviving_steps(make):
    run = make({2: LOW, 4: LOW})
    shutil.copytree(run.submission(1).folder, run.submission(2).folder)
    configure(run.submission(2), OTHER)
    attempt = run.new_attempt(AttemptRecord(2, "launch", 2))
    attempt.record_start(Start(2, [], [[1, 2]]))
    log(attempt, {4: HIGH})
    rewound = compare([make({4: LOW}, OTHER), run])[1]
    assert rewound["differences"][0]["mean"] == GAIN
    assert rewound["settings"] == {"trainer.lr (earlier)": [1e-3]}


def test_an_edited_reward_makes_another_group_and_a_warning(make):
    runs = [make({4: LOW}), make({4: HIGH})]
    (copy,) = runs[1].submission(1).origin.code.values()
    (runs[1].root / copy).chmod(0o600)
    (runs[1].root / copy).write_text("def vowels(completions, **_): return [1]")
    assert "scored otherwise than group 1 (code of rewards.py" in notes(compare(runs)[1])


def test_runs_without_each_prompts_reward_are_shown_with_the_reason(make, old, tmp_path):
    shutil.unpack_archive(SUPPORT / "releases/format-1-sft.tar.xz", tmp_path, filter="data")
    blind = make({}, OTHER)
    identity = json.loads((blind.root / "run.json").read_text())
    identity["facts"]["rows"]["eval"] = 0
    (blind.root / "run.json").write_text(json.dumps(identity))
    reports = compare([old, Run(tmp_path / "run"), blind])
    assert reports[0]["eval_reward"] == 0 and "not on record" in notes(reports[0])
    assert reports[1]["eval_loss"] > 0 and "without rollouts" in notes(reports[1])
    assert "no evaluation data" in notes(reports[2])
    assert not any(report["counted"] or report["differences"] for report in reports)


def test_an_old_run_does_not_change_the_step_of_the_others(make, old):
    longer = {"trainer.steps": 8}
    runs = [make({4: LOW, 6: LOW}, longer), make({4: LOW, 6: HIGH}, longer | OTHER)]
    reports = compare([old, *runs])
    assert [report["eval_step"] for report in reports] == [4, 6, 6]
    assert reports[2]["differences"][0]["against"] == 2


def test_it_imports_no_torch(old):
    code = (
        "import sys; from slurmrl.cli.study.compare import compare; "
        f"compare([{str(old.root)!r}]); assert not {{'torch', 'transformers'}} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)

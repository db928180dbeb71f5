"""Data sets with an environment, a length limit and a system prompt of their own."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny_chat
from playing import Stage, call

from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.config.references import frozen_references
from slurmrl.config.schema import LaterJob, may_change
from slurmrl.config.secrets import refuse_secrets
from slurmrl.data.group import Failures
from slurmrl.data.store import Rows
from slurmrl.models.checks import check_context, longest_sequence
from slurmrl.tracking.failures import FailureWatch
from slurmrl.trainers.algorithms.updates import Planner

CODE = """
def locker(number: int):
    return "hat"

def one(completions, **columns):
    return [1.0] * len(completions)

class Twice:
    left = 2

    @classmethod
    def check_row(cls, row, **args):
        assert row["prompt"] != "bad", "it is no task"

    def step(self, reply):
        self.left -= 1
        return "again", 3.0 if self.left else 1.0, not self.left

class Broken:
    def step(self, reply):
        return 1 / 0
"""
SETS = {
    "plain": "environment: none, max_new_tokens: 4, system_prompt: be brief",
    "tools": "max_new_tokens: 100",
    "twice": "environment: {fn: own.py:Twice, discount: 0.5, max_tokens: 300, concurrency: 1}",
    "short": "environment: {fn: own.py:Twice, max_turns: 1, max_tokens: 300}",
    "broken": "environment: own.py:Broken",
}
TOP = ["environment={tools: [own.py:locker], max_tokens: 600}", "rewards=[own.py:one]"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return tiny_chat.make_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, chat_model):
    """The evaluation sets say nothing but their names."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "test.jsonl").write_text('{"prompt": "test"}')
    train = ", ".join(f"{{path: {folder}/rows.jsonl, name: {n}, {s}}}" for n, s in SETS.items())
    evals = ", ".join(f"{{path: {folder}/test.jsonl, name: {name}}}" for name in SETS)
    settings = [f"data.train=[{train}]", f"data.eval=[{evals}]", *TOP]

    def script(prompt):
        return call("locker", number=7) if "locker" in prompt and "hat" not in prompt else "sixsix"

    with Stage(folder, chat_model, [{"prompt": "train"}], *settings, code=CODE) as stage:
        yield stage, dict(zip(SETS, stage.play(script), strict=True))


def test_one_engine_serves_plain_completions_and_each_sets_environment(mixed):
    stage, groups = mixed
    plain, tools, twice = (groups[name].samples[0] for name in ("plain", "tools", "twice"))
    assert (plain.episode, plain.text, plain.truncated) == (None, "sixs", True)
    assert stage.text(groups["plain"].prompt_ids).startswith("<s>system:be brief")
    assert [turn["content"] for turn in tools.episode.conversation[2:]] == ["hat", "sixsix"]
    assert (twice.turn_rewards, twice.reward) == ([3.0, 1.0], 5.0)
    assert "locker" not in stage.text(groups["twice"].prompt_ids)
    assert [group.curves for group in groups.values()][:4] == [[name] for name in SETS][:4]
    assert stage.gap([groups[name] for name in ("plain", "tools", "twice")]) < 1e-4


def test_limits_and_failures_have_the_keys_of_their_set(mixed):
    stage, groups = mixed
    assert groups["short"].samples[0].episode.cut_by == "data.train.3.environment.max_turns"
    assert groups["broken"].failures.counts["data.train.4.environment"] == 2
    watch = FailureWatch(stage.config, 2)
    for _ in range(4):  # a small set's failures do not hide among a large one's episodes
        watch.add(groups["broken"].failures)
        for _ in range(100):
            watch.add(Failures({"environment": 0}))
    assert "with data.train.4.environment.on_failure=0" in watch.verdict()


def test_each_group_has_its_own_discount_and_overlong_penalty(mixed):
    stage, groups = mixed
    algorithm = replace(stage.config.algorithm, baseline="none", scale="none", overlong_buffer=0.5)
    planner = Planner(replace(stage.config, algorithm=algorithm), None)
    trees = planner._with_advantages([groups["plain"], groups["twice"]])
    plain, twice = (np.unique(tree.completions[0].advantage).tolist() for tree in trees)
    assert plain == [1 - 1]  # its 4 tokens are all that it may have
    assert twice == [1 + 1, 3 + 0.5 * (1 + 1)]


def test_the_longest_sequence_and_a_later_limit_are_judged_set_by_set(mixed):
    config, facts = mixed[0].config, mixed[0].facts
    assert (
        longest_sequence(config.with_values({"data.train.4.environment.max_tokens": 200}), facts)
        == 600
    )
    longer = config.with_values({"data.train.0.max_new_tokens": 900})
    check_context(longer, facts)  # though the episodes' prompts are longer than the rest
    shorter = longer.with_values({"data.train.4.environment.max_tokens": 200})
    assert longest_sequence(shorter, facts) == 900 + facts.longest_prompts["data.train.0"]
    with pytest.raises(BadInput, match=r"data\.train\.0\.max_new_tokens=1020"):
        check_context(config.with_values({"data.train.0.max_new_tokens": 1020}), facts)


def test_held_out_rows_keep_their_sets_settings_and_get_its_curve(tmp_path, chat_model):
    path = f"path: {tmp_path}/rows.jsonl"
    sets = f"[{{{path}, name: a}}, {{{path}, name: b, {SETS['twice']}}}]"
    rows, settings = (
        [{"prompt": f"say {n}"} for n in range(4)],
        [f"data.train={sets}", "data.eval=[]"],
    )
    settings += ["data.eval_fraction=0.25", TOP[1]]
    held = Rows(Stage(tmp_path, chat_model, rows, *settings, code=CODE, samples=False).data, "eval")
    found = [(row.set_key, held.curves(index, row)) for index, row in enumerate(held)]
    assert found == [("data.train.0", ["held_out/a"]), ("data.train.1", ["held_out/b"])]


def test_a_row_that_its_environment_refuses_is_named(tmp_path, chat_model):
    rows = [{"prompt": "good"}, {"prompt": "bad"}]
    with pytest.raises(
        BadInput, match=r"(?s)rows.jsonl, line 2: .*own.py., line 13.*it is no task"
    ):
        Stage(tmp_path, chat_model, rows, "environment.fn=own.py:Twice", code=CODE, samples=False)


def test_a_plain_set_needs_a_reward_though_another_sets_environment_scores(tmp_path, chat_model):
    path, rows = f"path: {tmp_path}/rows.jsonl", [{"prompt": "go"}]
    sets = f"data.train=[{{{path}, name: a}}, {{{path}, name: b, environment: own.py:Twice}}]"
    settings = sets, "data.eval=[]", "rewards=[{fn: own.py:one, sources: [b]}]"
    with pytest.raises(BadInput, match="no reward applies"):
        Stage(tmp_path, chat_model, rows, *settings, code=CODE, samples=False)


def load(folder, train, *overrides, **sections):
    content = {"model": {"path": "m"}, "data": {"train": train}, "rewards": ["math"]} | sections
    (folder / "config.yaml").write_text(json.dumps(content))
    return load_config(folder / "config.yaml", overrides)


def test_a_sets_files_are_found_frozen_and_saved(tmp_path):
    (tmp_path / "server.py").touch()
    own = {"fn": "game.py:Game", "mcp": [{"command": ["python", "server.py"]}], "max_tokens": 100}
    config = load(tmp_path, ["a.jsonl", {"path": "b.jsonl", "environment": own}])
    assert frozen_references(config) == {
        "data.train.1.environment.fn": f"{tmp_path}/game.py:Game",
        "data.train.1.environment.mcp.0.command.1": f"{tmp_path}/server.py",
    }
    # The default length fits the short episodes, without shortening the other set's completions.
    assert [view.rollout.max_new_tokens for view in config.for_sets().values()] == [256, 50]
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_saved(tmp_path / "saved.yaml") == config
    assert may_change(LaterJob.RESUME, "data.train.1.environment.max_turns")
    assert may_change(LaterJob.EVAL, "data.eval.0.environment.max_tokens")
    assert not may_change(LaterJob.RESUME, "data.train.1.environment.max_tokens")
    with pytest.raises(BadInput, match="saved with the run"):
        refuse_secrets(
            config, {"data.train.1.environment.mcp.0.command": ["--key=sk-" + "a1" * 12]}
        )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.eval=c.jsonl"], "data.eval.0 does not say which environment plays it"),
        (["rewards=[]"], "data.train.0 has no environment, so it needs rewards"),
        (
            ["data.train.0.environment.max_turns=3"],
            "data.train.0.environment.max_turns does nothing",
        ),
        (["data.train.1.environment.fn=gym"], r"data.train.1.environment.fn must.*gymnasium"),
        (["data.train.1.path="], "data.train.1.path"),
        (["data.train.1.environment.mcp=[python, server.py]"], "takes keys, such as {command"),
        (
            ["data.train.1.environment.max_tokens=50", "data.train.1.max_new_tokens=50"],
            "data.train.1.environment.max_tokens must exceed data.train.1.max_new_tokens",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_its_own_key(tmp_path, overrides, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, ["a.jsonl", {"path": "b.jsonl", "environment": "g.py:Game"}], *overrides)

"""What an evaluation takes from the `eval` section, and what from training."""

import pytest
import tiny_chat
from playing import Stage, call

from slurmrl.api.login_node import trials
from slurmrl.config.errors import BadInput
from slurmrl.config.load import dump_config, load_config, load_saved
from slurmrl.config.references import frozen_references
from slurmrl.data.group import Failures, GroupScores
from slurmrl.models.checks import longest_generated, longest_sequence
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.tickets import Block
from slurmrl.tracking.comparison.settings import config_settings
from slurmrl.tracking.failures import FailureWatch

CODE = """
def locker(number: int):
    return "hat" * 20

def one(completions, **columns):
    return [1.0] * len(completions)

def needs_column(completions, absent, **columns):
    return absent
"""


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return tiny_chat.make_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    return lambda *overrides: load_config(project.folder / "config.yaml", overrides)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{}", (1, 0, 1, 0)),
        ("{samples: 4}", (4, 0.9, 0.8, 64)),
        ("{temperature: 0.6, top_p: 1}", (1, 0.6, 1, 0)),
        ("{samples: 4, top_p: 0.95, top_k: 20}", (4, 0.9, 0.95, 20)),
    ],
)
def test_sampling(load, settings, expected):
    config = load("rollout={temperature: 0.9, top_p: 0.8}", f"eval={settings}").evaluation
    rollout = config.rollout
    assert (
        config.samples_per_prompt,
        rollout.temperature,
        rollout.top_p,
        rollout.most_kept,
    ) == expected


def test_only_an_evaluation_sets_own_length_comes_before_that_of_eval(load):
    sets = [
        "data.train.max_new_tokens=5",
        "data.eval=[a.jsonl, {path: b.jsonl, max_new_tokens: 6}]",
    ]
    config = load(*sets, "data.eval_fraction=0.1", "eval.max_new_tokens=7")
    lengths = {
        key: [use.for_set(key).rollout.max_new_tokens for use in config.uses_of(key)]
        for key in config.data.sources
    }
    assert lengths == {"data.train.0": [5, 7], "data.eval.0": [7], "data.eval.1": [6]}


def test_its_rewards_are_saved_frozen_and_named_by_their_own_keys(load, tmp_path):
    config = load("eval.rewards=[mine.py:f]")
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert load_saved(tmp_path / "saved.yaml", []) == config
    assert frozen_references(config)["eval.rewards.0.fn"].endswith("/project/mine.py:f")
    watch = FailureWatch(config.evaluation, 1)
    for _ in range(4):
        watch.add(Failures({"f": 1}, {"f": "it raised"}))
    assert "eval.rewards.0.on_failure=0" in watch.verdict()


def test_runs_that_are_evaluated_otherwise_are_not_seeds_of_one_another(load):
    usual = config_settings(load())
    assert config_settings(load("eval.every_steps=9")) == usual
    assert config_settings(load("eval.temperature=0.5")) != usual


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["eval.temperature=0.001"], "must be 0, which is greedy, or at least 0.01"),
        (["eval.max_tokens=64"], "there is no environment"),
        (["eval.rewards=[maths]"], "eval.rewards.0.fn: unknown reward"),
        (["eval.rewards=[{fn: math, args: {x: 1}}]"], "eval.rewards.0.args: math has no"),
        (["eval.rewards=[{fn: exact, sources: [train]}]"], "no reward applies"),
        (["eval.rewards=[math]"], "no column 'answer'"),
        (["eval.rewards=[own.py:needs_column]"], "missing 1 required"),
        (["eval.rewards=[own.py:misspelt]"], "eval.rewards.0.fn: cannot load"),
        (["eval.max_new_tokens=1020"], "eval.max_new_tokens=1020 and the longest prompt"),
        (
            ["environment.tools=[own.py:locker]", "eval.max_tokens=2000"],
            "eval.max_tokens=2000 exceeds",
        ),
        (
            ["environment.tools=[own.py:locker]", "eval.max_new_tokens=1024"],
            "Raise eval.max_tokens",
        ),
    ],
)
def test_what_cannot_work_is_refused_on_the_login_node(tmp_path, chat_model, overrides, cause):
    options = ["rewards=[own.py:one]", "data.eval.name=held", "data.train.name=train", *overrides]
    with pytest.raises(BadInput, match=cause):
        stage = Stage(tmp_path, chat_model, [{"prompt": "go"}], *options, code=CODE, samples=False)
        trials.load_functions(stage.config)
        trials.try_rewards(stage.config, stage.data)


def test_an_episode_gets_the_lengths_and_the_rewards_of_its_purpose(tmp_path, chat_model):
    def script(prompt):
        return "x" * 200 if "hathat" in prompt else call("locker", number=1)

    options = ["environment={tools: [own.py:locker], max_tokens: 500}", "rewards=[own.py:one]"]
    options += [
        "eval={max_new_tokens: 150, max_tokens: 900, rewards: [{fn: own.py:one, weight: 5}]}"
    ]
    options += ["rollout={group_size: 2, max_new_tokens: 100}"]
    with Stage(tmp_path, chat_model, [{"prompt": "go"}], *options, code=CODE) as stage:
        blocks = [Block(0, "train", 0, 1, 0), Block(0, "evaluate", 0, 1, 0)]
        with stage.scripted(script):
            for block in blocks:
                stage.producer.start(block)
                while not stage.producer.is_scored(block):
                    stage.producer.step()
        trained, evaluated = (stage.producer.take_groups(block)[0] for block in blocks)
    assert longest_sequence(stage.config, stage.facts) == 500
    assert longest_generated(stage.config, stage.facts) == 900
    short, long = trained.samples[0], evaluated.samples[0]
    assert (short.episode.cut_by, short.reward) == ("environment.max_tokens", pytest.approx(0.9))
    assert (long.episode.cut_by, long.reward) == ("eval.max_new_tokens", pytest.approx(4.9))
    assert long.longest_turn == 150
    (sent,) = outcomes.decode(outcomes.encode([GroupScores.outcome_of(evaluated, 0)]), "file")
    assert not sent.arrays and GroupScores.from_outcome(sent).scored[0].tokens == len(
        long.token_ids
    )

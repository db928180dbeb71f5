"""`score` shows a reward the very arguments that it got when an evaluation made the samples."""

import json

import pytest
import tiny_chat
from playing import Stage, call

from slurmrl.api.score import score
from slurmrl.data.store import Rows
from slurmrl.models.images import as_picture
from slurmrl.tracking.history import with_row

CODE = """
import json

def locker(number: int):
    return "hat"

def echo(completions, completion_ids, trainer_state, log_extra, log_metric, **given):
    given["completions"] = completions
    with open(__file__ + ".seen", "a") as file:
        print(json.dumps(given, sort_keys=True), file=file)
    return [1.0] * len(completions)
"""
SHOTS = [
    {"role": "user", "content": "1"},
    {"role": "assistant", "content": "one"},
    {"role": "user", "content": "2"},
]
TAKEN = {"completion": "theirs", "reward": 7, "step": "a", "set_key": "b", "truncated": "maybe"}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return tiny_chat.make_model(tmp_path_factory.mktemp("chat"))


def assert_regraded(stage, script):
    """Returns the arguments for the first sample."""
    path, rows, rewards = stage.data / "samples.jsonl", Rows(stage.data, "eval"), []
    with path.open("w") as file:
        for group in stage.play(script):
            row = rows[group.row]
            for sample in group.samples:
                record = {"evaluation": 1, "step": 0, "set_key": row.set_key} | sample.record
                print(json.dumps(with_row(record, row)), file=file)
                rewards.append(sample.reward)
    seen = stage.data.with_name("own.py.seen")
    first = seen.read_text().splitlines()
    seen.unlink()
    assert [each["reward"] for each in score(stage.config, path)] == rewards
    assert sorted(seen.read_text().splitlines()) == sorted(first)
    return {name: column[0] for name, column in json.loads(first[0]).items()}


def test_templates_and_columns_whose_names_a_sample_has(tmp_path, chat_model):
    rows = [{"prompt": "go", "mistakes": 2, **TAKEN}, {"prompt": SHOTS, "other": [1], **TAKEN}]
    options = [
        "rewards=[exact]",
        "eval.rewards=[own.py:echo, exact]",
        "data.prompt_template=do {prompt}",
    ]
    options += ["data.train.answer_key=step", "data.eval.answer_key=completion"]
    with Stage(tmp_path, chat_model, rows, *options, code=CODE) as stage:
        seen = assert_regraded(stage, lambda prompt: "theirs")
    assert seen.items() >= (TAKEN | {"prompt": "go", "prompts": "do go", "mistakes": 2}).items()


def test_an_episode_after_a_prompt_with_replies(tmp_path, chat_model):
    options = ["rewards=[own.py:echo]", "environment.tools=[own.py:locker]"]
    with Stage(
        tmp_path, chat_model, [{"prompt": SHOTS, "mistakes": 2}], *options, code=CODE
    ) as stage:
        seen = assert_regraded(
            stage, lambda p: "done" if "hat" in p[-60:] else call("locker", number=1)
        )
    assert [message["role"] for message in seen["completions"]] == [
        "assistant",
        "tool",
        "assistant",
    ]


def test_a_row_with_an_image(tmp_path):
    image = as_picture(tiny_chat.noise(0)).url
    rows = [{"prompt": "what colour", "image": image, "answer": "red"}]
    model = tiny_chat.make_seeing_model(tmp_path / "model")
    with Stage(tmp_path, model, rows, "rewards=[own.py:echo]", code=CODE) as stage:
        seen = assert_regraded(stage, lambda prompt: "red")
    assert seen["prompts"][0]["content"][0]["type"] == "image"

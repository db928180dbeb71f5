"""What workers record for the trainer to replay: experts, and the mask of top-p and top-k."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import replaying
import tiny_chat
from playing import CPU, Stage, call, in_turn
from published import make_published
from transformers import AutoConfig, AutoModelForCausalLM

from slurmrl.config.schema import Config, Rollout
from slurmrl.data.group import EXPERTS, KEPT, Group, Sample
from slurmrl.episodes.prefix import Prefix
from slurmrl.models.loading import load_model, read_model
from slurmrl.protocol.exchange.tickets import Block
from slurmrl.rollout.engines.base import Completion, Request
from slurmrl.rollout.engines.transformers_engine import TransformersEngine
from slurmrl.rollout.engines.vllm.replay import GroupRecorder
from slurmrl.rollout.episodes import samples
from slurmrl.rollout.episodes.transcript import ModelCall, as_sequences
from slurmrl.trainers.text.batching import by_branch, to_tree
from slurmrl.trainers.text.policy import Policy

ROLLOUT = Rollout(max_new_tokens=6, temperature=replaying.TEMPERATURE, router_replay=True)
AGENT = """
import openai

def run(row):
    client, start = openai.OpenAI(), [{"role": "user", "content": "go on"}]
    def ask(*messages):
        options = {"model": "m", "temperature": 0, "top_p": 0.01}
        return client.chat.completions.create(messages=messages, **options).choices[0].message
    first = ask(*start)
    for word in ("left", "right"):
        ask(*start, first, {"role": "user", "content": word})
    ask({"role": "user", "content": "go back"})
    return 1
"""


@pytest.mark.parametrize(
    "family", ["deepseek_v3", pytest.param("nemotron_h", marks=pytest.mark.full)]
)
def test_the_transformers_engine_records_what_the_trainer_would_choose(tmp_path, family):
    model, config = make_published(tmp_path, family, quantization=None), Config(rollout=ROLLOUT)
    engine = TransformersEngine(model, config, "float32", CPU, [*range(3, 256, 16)])
    engine._load(read_model(model, False))
    policy = Policy(load_model(model, "float32", {}), config, CPU)
    assert max(replaying.check_experts(engine, policy, least_share=1)) < 1e-4
    replaying.check_mask(engine, policy, tolerance=1e-4)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    tiny_chat.make_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = AutoConfig.for_model("qwen3_moe", **tiny_chat.TEXT, **experts)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def assert_replays(stage, script, branches):
    problem = stage.producer._problem
    stage.producer._problem = lambda *ticket: replace(problem(*ticket), records_experts=True)
    (group,) = stage.play(script)
    assert [len(sample.branches) for sample in group.samples] == [branches] * 2
    trees = by_branch([to_tree(group, group.samples, [0, 0])])
    assert replaying.share_as_trainer(stage.policy(), trees) == 1
    assert stage.gap([group]) < 1e-4 > stage.gap([group], packs=False)
    return group


def test_an_episode_has_experts_for_its_tools_output_too(tmp_path, mixture):
    options = ["environment.tools=[own.py:f]", "rewards=[length]", "rollout.router_replay=true"]
    with Stage(tmp_path, mixture, [{"prompt": "go"}], *options, code="def f(): return 7") as stage:
        assert_replays(stage, in_turn(call("f"), "done"), branches=1)


@pytest.mark.parametrize("rerender", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_agent_that_forks_and_starts_afresh_gets_the_runs_top_p(tmp_path, mixture, rerender):
    options = ["environment.agent=own.py:run", f"environment.rerender={rerender}"]
    options.append("rollout={router_replay: true, top_p: 0.9, max_new_tokens: 5}")
    with Stage(tmp_path, mixture, [{"prompt": "go"}], *options, code=AGENT) as stage:
        sampled = stage.producer._problem(Block(0, "evaluate", 0, 1, 0), 0)
        assert not sampled.records_experts and (sampled.top_k, sampled.top_p) == (64, 0.9)
        stage.producer._config = stage.config.with_values({"eval.samples": 1})
        greedy = stage.producer._problem(Block(0, "evaluate", 0, 1, 0), 0)
        assert (greedy.temperature, greedy.top_k, greedy.top_p) == (0, 0, 1)
        stage.producer._config = stage.config
        group = assert_replays(stage, None, branches=3)
    assert 5 < (group.samples[0].extras[KEPT] >= 0).sum(1).mean() < 64


def test_each_turn_keeps_the_experts_with_which_it_was_sampled():
    def answered(number, parent, prompt, made):
        """Every choice that it records is its own number."""
        asked = ModelCall(number, Prefix(), Prefix(), [], Prefix().plus(prompt), parent, 0)
        asked.tokens = asked.prompt.plus(made)
        in_prompt = np.full(len(prompt) - 1 - asked.inherited, number)
        extras = {EXPERTS: [np.full(len(made), number)]}
        asked.completion = Completion(made, extras=extras, prompt_experts=in_prompt)
        return asked

    first = answered(1, None, [5, 6], [7, 8])
    fork = answered(2, first, [5, 6, 7, 8, 4], [4])
    second = answered(3, first, [5, 6, 7, 8, 9], [3])
    by_chance = answered(4, None, [5, 6, 7, 8, 9, 3, 3], [1])
    rewritten = answered(5, second, [5, 6, 8], [1])
    sequences = as_sequences([first, fork, second, by_chance, rewritten])
    found = sorted(samples._experts(sequence).tolist() for sequence in sequences)
    assert found == [[1, 1, 1, 2, 2], [4, 4, 4, 3, 3, 4, 4], [5, 5, 5]]


def test_a_mask_is_stored_without_its_padding():
    kept = np.full((1000, 64), -1, np.int32)
    kept[:, 0], kept[7, :3] = 5, [5, 6, 0]
    sample = Sample(*[np.ones(1000)] * 3, "", False, 1.0, {}, extras={KEPT: kept})
    outcome = Group(0, np.ones(2), [sample]).to_outcome(0)
    assert sum(array.nbytes for array in outcome.arrays.values()) < 1000 * (12 + 7)
    np.testing.assert_array_equal(Group.from_outcome(outcome).samples[0].extras[KEPT], kept[:, :3])


def test_vllms_ties_beyond_top_k_and_its_tokens_beyond_a_cut_are_left_out():
    """vLLM keeps 7, 8 and 9, and samples 9, twice a step. Its second layer of three is dense."""
    request = Request(0, [1, 1, 1, 1], [0], 1.0, top_k=2, experts_from=1)
    recorder = GroupRecorder(request, completion := Completion(), layers=[0, 2], vocabulary=99)
    ids, logprobs = np.array([[9, 7, 8]] * 2), np.log([[0.2, 0.6, 0.2]] * 2)
    scores = SimpleNamespace(logprob_token_ids=ids, logprobs=logprobs)
    experts = np.arange(3 * 202).reshape(202, 3, 1)
    for step, rows in enumerate(np.split(experts, range(4, 202, 2)), 1):
        output = SimpleNamespace(request_id="a", new_token_ids=[9, 9], routed_experts=rows)
        output.new_logprobs, taken = scores, 1 if step == 100 else 2
        completion.extend(Completion([9] * taken, [logprobs[0, 0]] * taken))
        recorder.add(output, completion, has_ended=step == 100)
    assert completion.arrays()[KEPT].tolist() == [[7, 9]] * 199
    assert completion.logprobs == pytest.approx([np.log(0.25)] * 199)
    np.testing.assert_array_equal(completion.prompt_experts, experts[:2, ::2])
    np.testing.assert_array_equal(completion.arrays()[EXPERTS], experts[2:-1, ::2])

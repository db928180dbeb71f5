"""Where the line runs between a sound run and one that must stop."""

import random
import time

import httpx
import pytest
from servers import Server

from slurmrl.config.schema import Algorithm, Config, Environment, Eval, Reward
from slurmrl.data.group import DECLINED, Failures
from slurmrl.data.store import Row
from slurmrl.protocol.exchange.tickets import Outcome
from slurmrl.rewards.batch import Batch
from slurmrl.rewards.outage import looks_like_outage
from slurmrl.rewards.pool import RewardPool
from slurmrl.tracking.failures import FailureWatch
from slurmrl.tracking.passing import deciding_rewards, passes
from slurmrl.trainers.algorithms.advantages import normalised
from slurmrl.trainers.metrics.health import Health

SOUND = {"reward": 0.5, "pass_at_1": 0.5, "no_variance_share": 0.2, "truncated_share": 0.1}
SOUND |= {"step": 1, "grad_norm": 0.3, "entropy": 0.5, "logprob_gap": 0.02, "staleness_max": 1}
FLAT = {"no_variance_share": 1.0, "grad_norm": 0.0}


def verdict_on(counts, name="a", on_failure=None):
    """Each count is the failed samples of one prompt's eight. A step has 32 prompts."""
    watch = FailureWatch(Config(rewards=[Reward("f.py:a", on_failure=on_failure)]), 8)
    for number, count in enumerate(counts, 1):
        watch.add(Failures({name: count}, {name: "the traceback"} if count else {}))
        if number % 32 == 0 and (verdict := watch.verdict()):
            return verdict


def test_a_long_run_outlives_rare_failures_but_not_common_ones():
    draw = random.Random(0).random
    assert verdict_on([8 * (draw() < 0.003) for _ in range(50_000)]) is None
    assert verdict_on([0] * 5000 + [1] * 320).endswith("the traceback")
    assert "for 75%" in verdict_on([6] * 32)


def test_on_failure_allows_many_failures_but_not_nearly_all():
    assert verdict_on([6] * 640, on_failure=0) is None
    assert "too many for on_failure" in verdict_on([0] * 640 + [8] * 64, on_failure=0)


def test_none_may_skip_whole_rows_but_not_single_completions():
    assert verdict_on([8, *[0] * 9] * 64, DECLINED) is None
    assert "on_failure" in verdict_on([7, *[0] * 9] * 64, DECLINED)
    assert "on_failure" in verdict_on([8, 0] * 16, DECLINED)


@pytest.mark.parametrize("baseline", ["group", "leave_one_out"])
def test_a_lone_survivor_has_no_advantage(baseline):
    assert normalised([[50.0], [0.0, 1.0]], Algorithm(baseline=baseline))[0] == [0]


def health_after(rows, *rewards, past=(), topics=None, **algorithm):
    config = Config(rewards=[Reward(each) for each in rewards], algorithm=Algorithm(**algorithm))
    topics = [] if topics is None else topics
    health = Health(config, lambda _, topic: topics.append(topic), past)
    for row in rows:
        health.check_step(SOUND | row)
    return health.verdict


def test_flat_rewards_and_cut_completions_are_warned_of():
    rows = [{"no_variance_share": 0.6 * (step != 7), "truncated_share": 0.6} for step in range(18)]
    health_after(rows[:-1], topics=(topics := []))
    assert topics == ["truncated_share"]
    health_after(rows, topics=(topics := []))
    assert topics == ["truncated_share", "no_variance_share"]


def test_flat_steps_that_a_kind_explains_get_no_second_warning():
    health = Health(Config(), lambda message, _: pytest.fail(message), ())
    for _ in range(25):
        health.check_step(SOUND | FLAT, "No episode succeeded.")
    assert health.verdict.endswith("No episode succeeded.")


def test_a_broken_run_names_the_limits_that_cut_its_episodes_off():
    row = FLAT | {"reward": 0.0, "pass_at_1": 0.0, "truncated_share": 1}
    row |= {"truncated_by/environment.max_tokens": 0.25, "truncated_by/environment.max_turns": 0.75}
    verdict = health_after([row] * 25)
    assert "raise environment.max_turns (which 75%" in verdict and "max_new_tokens" not in verdict
    assert "or environment.max_tokens" in verdict


def test_no_gradient_stops_only_an_unsolved_task():
    stuck = FLAT | {"reward": 0.0, "pass_at_1": 0.0}
    assert health_after([*[stuck] * 24, {}] * 4, "math") is None
    assert "raise rollout.max_new_tokens" in health_after([stuck | {"truncated_share": 1}] * 25)
    assert health_after([stuck | {"grad_norm": 1e-4}] * 25, kl=0.01)
    assert health_after([stuck | {"grad_norm": 0.1}] * 25, baseline="batch") is None
    assert health_after([FLAT | {"reward": 1.0, "pass_at_1": 1.0}] * 99, "math") is None
    # Only the format is learnt, which is known only if the reward that checks answers is ours.
    plateau, past = [FLAT | {"reward": 0.8, "pass_at_1": 0.0}] * 25, [{"reward": 0.1}]
    assert health_after(plateau, "math", "format", past=past)
    assert health_after(plateau, "f.py:closeness", past=past) is None


def test_a_gap_stops_the_run_at_once_only_if_staleness_cannot_explain_it():
    wide = {"logprob_gap": 0.9}
    assert health_after([*[wide] * 9, {}] * 3) is None
    assert "lower trainer.lr" in health_after([wide] * 10)
    assert "same weights" in health_after([wide | {"staleness_max": 0}])


def test_skipped_steps_stop_the_run_also_if_they_are_not_in_a_row():
    for period, stops in ((2, True), (20, False)):
        health = Health(Config(), lambda *_: None, [])
        for step in range(500):
            health.check_skips({"step": step, "skipped": step % period == 0})
        assert bool(health.verdict) == stops


def test_an_evaluation_that_its_workers_could_not_finish_does_not_count():
    health, lost = Health(Config(), lambda *_: None, []), Outcome(0, dropped="6 tries failed")
    assert health.check_evaluation(0, [Outcome(0)] * 99 + [lost])
    assert not health.check_evaluation(0, [Outcome(0)] * 90 + [lost] * 10)
    assert "6 tries failed" in health.verdict


def test_a_tool_that_has_worked_may_raise_for_long():
    def outcome(**use):
        return Outcome(0, info={"tools": {"look": use}})

    health = Health(Config(), lambda *_: None, [])
    for batch in ([outcome(raised=99), outcome(returned=1)], [outcome(raised=999)]):
        health.check_batch(1, batch)
    assert health.verdict is None
    health.check_batch(3, [outcome(raised=99, error="KeyError")])
    assert "the tool look" in health.verdict


@pytest.mark.parametrize(
    ("rewards", "decides"),
    [
        (["f.py:brevity", "format", ("math", 0.1)], "math"),
        (["f.py:answer_format", "f.py:style", ("f.py:correctness", 0.5)], "correctness"),
        ([("length", 2), ("f.py:style", 0.1), "f.py:compute_score"], "compute_score"),
    ],
)
def test_the_reward_that_says_right_or_wrong(rewards, decides):
    pairs = [each if isinstance(each, tuple) else (each, 1) for each in rewards]
    config = Config(rewards=[Reward(fn, weight=weight) for fn, weight in pairs])
    assert deciding_rewards(config)[0] == decides
    other = deciding_rewards(config)[-1]
    own = Eval(rewards=[Reward("f.py:mine")], pass_by=["mine", other])
    config = config.with_values({"eval": own})
    assert (deciding_rewards(config), deciding_rewards(config.evaluation)) == ([other], ["mine"])


def test_each_sample_is_judged_by_a_reward_that_applies_to_it():
    config = Config(rewards=[Reward("math"), Reward("f.py:score")], environment=Environment("e"))
    deciding = deciding_rewards(config)
    assert passes(deciding, {"math": None, "environment": 1.0, "score": 0.0}, {})
    assert not passes(deciding, {"math": 0.0, "environment": 1.0, "score": 5.0}, {})
    assert passes(deciding, {"score": 0.4}, {"score/acc": 1.0})


@pytest.mark.parametrize(("status", "is_outage"), [(None, True), (503, True), (400, False)])
def test_the_errors_of_http_clients_are_recognised(status, is_outage):
    import openai
    import requests

    with Server(lambda _: status and (status, {})) as server:
        for ask in (
            lambda: httpx.get(server.url).raise_for_status(),
            lambda: requests.get(server.url).raise_for_status(),
            openai.OpenAI(base_url=server.url, api_key="k", max_retries=0).models.list,
        ):
            with pytest.raises((OSError, httpx.HTTPError, openai.APIError)) as raised:
                ask()
            assert looks_like_outage(raised.value) == is_outage


def test_a_judge_is_waited_for_but_a_completion_that_breaks_it_has_failed():
    up_from = time.monotonic() + 4

    def answer(request):
        is_down = time.monotonic() < up_from or b"poison" in request.body
        return (500, b"") if is_down else (200, {"choices": [{"message": {"content": "5"}}]})

    with Server(answer) as server:
        judge = Reward("judge", args={"url": server.url, "model": "m"}, timeout_seconds=1)
        pool = RewardPool(Config(rewards=[judge]), 1, outlasts_outages=True)
        scores = pool.submit(Batch(Row("p", "a", {}, "set"), ["ok", "poison"], [[1]] * 2)).result()
        pool.close()
    assert scores.totals == [0.5, None] and "status 500" in scores.error and not pool.outage


@pytest.mark.parametrize(
    ("on_load", "on_call"),
    [
        ("raise ModuleNotFoundError", "pass"),  # what Python makes of a failed look-up
        ("pass", "os._exit(9)"),
        ("pass", "raise OSError(errno.ESTALE, 'stale')"),
    ],
)
def test_a_passing_fault_of_a_rewards_process_costs_no_sample(tmp_path, on_load, on_call):
    (tmp_path / "own.py").write_text(
        "import errno, os\n"
        "def is_first(name):\n"
        "    return not os.path.exists(__file__ + name) and open(__file__ + name, 'w')\n"
        f"if is_first('load'): {on_load}\n"
        "def reward(completions):\n"
        f"    if is_first('call'): {on_call}\n"
        "    return [1.0] * len(completions)\n"
    )
    reward = Reward(f"{tmp_path}/own.py:reward", on_failure=0.0)
    pool = RewardPool(Config(rewards=[reward]), 1, outlasts_outages=True)
    scores = pool.submit(Batch(Row("p", "a", {}, "set"), ["x"], [[1]])).result()
    pool.close()
    assert (scores.totals, scores.error) == ([1.0], None)

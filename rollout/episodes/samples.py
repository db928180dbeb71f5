"""From the results of a problem's episodes to the rewards' input, and to a group to train on."""

import os
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ...config.references import EPISODE_REWARDS
from ...config.schema import Config
from ...data.group import EXPERTS, TURN, Branch, EpisodeRecord, Failures, Group, Sample, ToolUse
from ...rewards.batch import Batch
from ...rewards.pool import Scores
from ..engines.base import Completion
from ..text import Problem
from .episode import EpisodeResult
from .transcript import ModelCall, as_sequences


def reward_batch(problem: Problem, results: list[EpisodeResult]) -> Batch:
    """What the rewards are given: only the episodes in which the environment did not fail."""
    episodes = [result.calls for result in results if not result.error]
    lasts = [result.final for result in results if not result.error]
    return Batch(
        problem.row,
        [call.text for call in lasts],
        [[token for call in calls for token in call.completion.token_ids] for calls in episodes],
        problem.block.version,
        [call.conversation for call in lasts],
        [call.first_reply_index for call in lasts],
        [bool(call.cut_by) for call in lasts],
    )


def make_group(
    problem: Problem, results: list[EpisodeResult], scores: Scores, config: Config
) -> Group:
    """`scores` are those of `reward_batch`. A failed episode gets `environment.on_failure`."""
    sequences = [as_sequences(result.calls) for result in results]
    prompt_ids = _shared_prefix([sequence for episode in sequences for sequence in episode])
    lowest = min(0.0, *(result.reward or 0.0 for result in results))
    samples, score_indices, failures, errors = [], count(), 0, dict(scores.failures.errors)
    for result, episode in zip(results, sequences, strict=True):
        scored = {} if result.error else scores.of(next(score_indices))
        if result.has_given_up:  # or a limit would be a way out of a bad reward
            result = replace(result, reward=lowest)
        if why := result.error or _why_unscored(result, scored, config):
            failures += 1
            errors.setdefault("environment", _describe_failure(problem, result, why))
            value = config.environment.on_failure if result.calls else None
            result = replace(result, reward=value, turn_rewards=[0.0] * len(result.calls))
            scored = {"reward": None if value is None else 0.0, "rewards": {}, "details": {}}
        samples.append(_sample(result, episode, len(prompt_ids) - 1, scored))
    failed = Failures(scores.failures.counts | {"environment": failures}, errors)
    tools = ToolUse.total(result.tools for result in results)
    pictures = list(results[0].pictures.values())
    group = Group(problem.row_index, prompt_ids, samples, failed, problem.curves, pictures, tools)
    first = next((episode[0] for episode in sequences if episode), None)
    experts = _experts(first) if first else None
    if experts is None:
        return group
    return replace(group, prompt_experts=experts[: len(prompt_ids) - 1])


def _why_unscored(result: EpisodeResult, scored: dict[str, Any], config: Config) -> str | None:
    """A user's agent need not give a reward, but then something else must."""
    has_other = config.environment.scorer or config.distill.teachers or scored["reward"] is None
    values = [result.reward, *scored["rewards"].values()]
    if config.environment.has_agent and not has_other and all(value is None for value in values):
        return "neither the agent nor any of the rewards gave a value"
    return None


def _describe_failure(problem: Problem, result: EpisodeResult, why: str) -> str:
    replies = [call.conversation[-1]["content"] for call in result.calls[-1:]]
    after = f", after the reply {str(replies[0])[-400:]!r}" if replies else ""
    return f"the environment failed on row {problem.row.number}{after}:\n{why}"


def _shared_prefix(sequences: list[list[ModelCall]]) -> np.ndarray:
    """The group's prompt, of one token at least. Each branch repeats the prompt's last token, so
    that one may be a placeholder."""
    prompts = [sequence[0].prompt.to_list() for sequence in sequences]
    return np.array(os.path.commonprefix(prompts) or [0])  # noqa: RUF071


def _experts(sequence: list[ModelCall]) -> np.ndarray | None:
    """The routers' choices at every input of a sequence, if they were recorded.

    A later call may compute an earlier turn again, and choose otherwise. Each turn keeps the
    choices with which it was sampled."""
    if sequence[-1].completion.prompt_experts is None:
        return None

    def own(call: ModelCall) -> np.ndarray:
        return np.concatenate([call.completion.prompt_experts, *call.completion.extras[EXPERTS]])

    lineage = [sequence[-1]]
    while lineage[-1].inherited and lineage[-1].parent:
        lineage.append(lineage[-1].parent)
    experts = np.concatenate([own(call) for call in reversed(lineage)])
    for call in reversed(sequence[:-1]):
        experts[call.inherited : len(call.tokens) - 1] = own(call)
    return experts


def _sample(
    result: EpisodeResult, sequences: list[list[ModelCall]], start: int, scored: dict[str, Any]
) -> Sample:
    """Each sequence becomes a branch, which begins at the position `start`."""
    sampled, turns, branches = Completion(), [], []
    turn_of = {call: turn for turn, call in enumerate(result.calls)}
    for sequence in sequences:
        for call in sequence:
            sampled.extend(call.completion)
            turns += [turn_of[call]] * len(call.sampled_positions)
        predictors = np.concatenate([call.sampled_positions for call in sequence]) - 1 - start
        inputs, experts = np.array(sequence[-1].tokens.to_list()[start:-1]), _experts(sequence)
        branches.append(Branch(inputs, predictors, None if experts is None else experts[start:]))
    sampled.extras.pop(EXPERTS, None)
    parts = dict(zip(EPISODE_REWARDS, (result.reward, sum(result.turn_rewards)), strict=True))
    reward = scored["reward"]
    final = result.final if result.calls else None
    continued = {call.parent for call in result.calls}
    others = [c.conversation for c in result.calls if c not in continued and c is not final]
    last = final.conversation if final else []
    return Sample(
        np.array(sampled.token_ids),
        np.array(sampled.logprobs),
        np.array(sampled.versions),
        text=final.text if final else "",
        truncated=bool(result.cut_by),
        reward=None if reward is None else reward + sum(part or 0.0 for part in parts.values()),
        rewards=scored["rewards"] | parts,
        details=scored["details"],
        extras=sampled.arrays() | {TURN: np.array(turns, np.int32)},
        branches=branches,
        episode=EpisodeRecord(result.turn_rewards, result.mistakes, last, others, result.cut_by),
    )

"""Tickets that stand for episodes: what each is told, and how they become a group to train on."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from ...config.references import EPISODE_REWARDS
from ...config.schema import Config
from ...data.group import TURN, Branch, EpisodeRecord, Failures, Group, Sample, ToolUse
from ...data.order import derive_seed
from ...data.prompts import Encoder
from ...data.store import Row
from ...models.checks import episode_limit
from ...models.images import Picture, inline_part, map_images
from ...models.vision import load_vision
from ...protocol.run.directory import Run
from ...rewards.batch import Batch
from ...rewards.pool import Scoring
from ..engines.base import Completion, Engine, Request
from ..jobs import Job, Tasks, likeliest
from .engine import EpisodeEngine
from .episode import Played, Rules
from .transcript import Call, Prompter, join


class EpisodeTasks(Tasks):
    def __init__(self, config: Config, run: Run, data: Path, eval_samples: int = 1) -> None:
        super().__init__(config, run, data, eval_samples)
        vision, stops = load_vision(run.model, config.data.image_args), run.facts.stop_token_ids
        tokenizer = vision.tokenizer if vision else self._tokenizer
        encoder = Encoder(tokenizer, config.data, bool(vision), reads_calls=True)
        limit = episode_limit(config, run.facts.context_length) or 0
        prompter = Prompter(encoder, tokenizer, vision, stops, config.environment.rerender, limit)
        self._rules = Rules(config, prompter, self._decode, set(stops))

    def wrap(self, engine: Engine) -> Engine:
        return cast(Engine, EpisodeEngine(engine, self._rules))

    def requests(self, job: Job) -> list[Request]:
        return [self._of_episode(each) for each in super().requests(job)]

    def _of_episode(self, request: Request) -> Request:
        job, ticket = request.key
        row, pictures = job.rows[ticket][1], {each.name: each for each in request.pictures}
        prompt = map_images(row.prompt, lambda part: inline_part(pictures[part["image"]]))
        told = row.columns | {"prompt": prompt, "answer": row.answer}
        if told.get("seed") is None:  # the same for a whole group, which compares like with like
            told["seed"] = derive_seed(self._config.seed, job.block.kind, ticket) % 2**31
        return replace(request, row=told, chat_defaults=(row.system, row.template_args))

    def _generated(self, job: Job, ticket: int, made: list[Any]) -> "Episodes":
        row, sound = job.rows[ticket][1], [each for each in made if not each.error]
        lasts = [each.calls[-1] for each in sound]
        texts = [call.conversation[-1]["content"] for call in lasts]
        token_ids = [
            [i for call in each.calls for i in call.completion.token_ids] for each in sound
        ]
        batch = Batch(
            row,
            texts,
            token_ids,
            job.block.version,
            [c.conversation for c in lasts],
            [c.start for c in lasts],
            [c.is_cut for c in lasts],
        )
        return Episodes(made, self._rewards.submit(batch), self._config)


@dataclass(frozen=True)
class Episodes:
    played: list[Played]
    scores: Scoring
    """Of those in which the environment did not fail."""
    config: Config

    def group(self, index: int, row: Row, curves: list[str]) -> Group:
        scores, on_failure = self.scores.result(), self.config.environment.on_failure
        sequences = [join(each.calls) for each in self.played]
        prompt_ids = _shared_start([own for each in sequences for own in each])
        samples, places, errors = [], iter(range(len(self.played))), dict(scores.failures.errors)
        lowest, failures = min(0.0, *(each.reward or 0.0 for each in self.played)), 0
        for played, own in zip(self.played, sequences, strict=True):
            scored = {} if played.error else scores.of(next(places))
            if played.has_given_up:  # or a limit would be a way out of a bad reward
                played = replace(played, reward=lowest)
            if why := played.error or self._why_unscored(played, scored):
                errors.setdefault("environment", _blame(row, played, why))
                failures, value = failures + 1, on_failure if played.calls else None
                played = replace(played, reward=value, turn_rewards=[0.0] * len(played.calls))
                scored = {"reward": None if value is None else 0.0, "rewards": {}, "details": {}}
            samples.append(_sample(played, own, len(prompt_ids) - 1, scored))
        failed = Failures(scores.failures.counts | {"environment": failures}, errors)
        tools = ToolUse.total(each.tools for each in self.played)
        pictures: list[Picture] = list(self.played[0].pictures.values())
        return Group(index, prompt_ids, samples, failed, curves, pictures, tools)

    def _why_unscored(self, played: Played, scored: dict[str, Any]) -> str | None:
        """An agent need not give a reward, but then something else must."""
        settings = self.config.environment
        has_other = settings.scorer or self.config.distill.teachers or scored["reward"] is None
        values = [played.reward, *scored["rewards"].values()]
        if settings.has_agent and not has_other and all(each is None for each in values):
            return "neither the agent nor any of the rewards gave a value"
        return None


def _blame(row: Row, played: Played, why: str) -> str:
    replies = [call.conversation[-1]["content"] for call in played.calls[-1:]]
    after = f", after the reply {str(replies[0])[-400:]!r}" if replies else ""
    return f"the environment failed on row {row.number}{after}:\n{why}"


def _shared_start(sequences: list[list[Call]]) -> np.ndarray:
    """One token at least. Each branch has the last one itself, so that one need not be shared."""
    prompts = [own[0].prompt_ids for own in sequences]
    return np.array(os.path.commonprefix(prompts) or [0])  # noqa: RUF071


def _sample(
    played: Played, sequences: list[list[Call]], trunk: int, scored: dict[str, Any]
) -> Sample:
    whole, turns, branches = Completion(), [], []
    for sequence in sequences:
        for call in sequence:
            whole.extend(call.completion)
            turns += [played.calls.index(call)] * len(call.places)
        predictors = np.concatenate([call.places for call in sequence]) - 1 - trunk
        branches.append(Branch(np.array(sequence[-1].token_ids[trunk:-1]), predictors))
    parts = dict(zip(EPISODE_REWARDS, (played.reward, sum(played.turn_rewards)), strict=True))
    reward = scored["reward"]
    continued = {call.parent for call in played.calls}
    *others, last = [c.conversation for c in played.calls if c not in continued] or [[]]
    return Sample(
        np.array(whole.token_ids),
        np.array(whole.logprobs),
        np.array(whole.versions),
        text=last[-1]["content"] if last else "",
        truncated=played.truncated,
        reward=None if reward is None else reward + sum(part or 0.0 for part in parts.values()),
        rewards=scored["rewards"] | parts,
        details=scored["details"],
        extras=likeliest(whole) | {TURN: np.array(turns, np.int32)},
        branches=branches,
        episode=EpisodeRecord(played.turn_rewards, played.mistakes, last, others),
    )

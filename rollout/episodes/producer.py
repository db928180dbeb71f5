"""The producer for which a sample is a whole episode, played in a process of its own."""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...config.schema import Config
from ...data.group import Failures, Group
from ...data.order import derive_seed
from ...episodes.host import EpisodeHost, EpisodeProcess, start_hosts
from ...episodes.rows import row_for_user
from ...protocol.run.directory import Run
from ...rewards.pool import Scores
from ..completions import CompletionProducer
from ..engines.base import TokenGenerator
from ..scoring import Answered
from ..text import Problem
from .episode import Episode, EpisodeResult
from .samples import make_group, reward_batch
from .transcript import Prompter

_IDLE_SECONDS = 0.005


@dataclass(eq=False)
class _Queue:
    """The episodes of one environment."""

    host: EpisodeHost
    waiting: deque[tuple[Episode, dict[str, Any]]] = field(default_factory=deque)
    """Those that have no process yet, each with the row that it will be given."""
    running: int = 0


class EpisodeProducer(CompletionProducer):
    """Passes the episodes' calls to the engine, and its completions back to them.

    The rows of a data set without an environment get plain completions from the same engine."""

    def __init__(
        self, config: Config, run: Run, data: Path, engine: TokenGenerator, evaluated: str
    ) -> None:
        super().__init__(config, run, data, engine, evaluated)
        self._run, self._hosts = run, self._start_hosts(config)
        """The hosts are by data set, and those with the same environment share one."""
        self._prompters: dict[tuple[EpisodeHost, int, int | None], Prompter] = {}
        """By environment and limits on tokens, since many data sets may have the same."""
        self._queues = {host: _Queue(host) for host in self._hosts.values()}
        self._running: dict[EpisodeProcess, Episode] = {}
        self._results: dict[Problem, dict[int, EpisodeResult]] = defaultdict(dict)
        """Of the problems that have episodes left to play, by the sample's index."""

    def has_room(self) -> bool:
        return not any(queue.waiting for queue in self._queues.values()) and super().has_room()

    def abort(self) -> None:
        for process, episode in self._running.items():
            self._hosts[episode.problem.row.set_key].end(process)
        self._queues = {host: _Queue(host) for host in self._queues}
        self._running, self._results = {}, defaultdict(dict)
        super().abort()

    def _start_hosts(self, config: Config) -> dict[str, EpisodeHost]:
        return start_hosts(config)

    def _add(self, problem: Problem) -> None:
        if (key := problem.row.set_key) not in self._hosts:
            return super()._add(problem)
        view = self._config_for(problem.block).for_set(key)
        kind = self._hosts[key], view.rollout.max_new_tokens, view.environment.max_tokens
        if kind not in self._prompters:
            self._prompters[kind] = Prompter(view, self._run, self._tokenizer)
        pictures = {picture.name: picture for picture in problem.pictures}
        # A whole group has one seed, so that it compares like with like.
        seed = derive_seed(self._config.seed, problem.block.kind, problem.ticket)
        row = row_for_user(problem.row, pictures, seed)
        for index in range(len(problem.seeds)):
            episode = Episode(self._prompters[kind], problem, index, pictures)
            self._queues[self._hosts[key]].waiting.append((episode, row))

    def _generate(self) -> list[Answered[Problem, Any]]:
        finished: list[Answered[Problem, Any]] = []
        for queue in self._queues.values():
            self._start_episodes(queue)
        active = [queue for queue in self._queues.values() if queue.running]
        for queue in active:
            seconds = 0 if self._engine.is_busy() else _IDLE_SECONDS / len(active)
            for process, message in queue.host.poll(seconds):
                if "end" not in message:
                    self._ask(process, message)
                    continue
                queue.running -= 1
                if answered := self._end(process, message["end"]):
                    finished.append(answered)
        for key, completions in self._engine.step() if self._engine.is_busy() else ():
            if isinstance(key, Problem):
                finished.append(self._answered(key, completions))
            else:
                process, call = key
                process.answer(self._running[process].answer(call, completions[0]))
        return finished

    def _group(self, answered: Answered[Problem, Any], scores: Scores) -> Group:
        if (key := answered.problem.row.set_key) not in self._hosts:
            return super()._group(answered, scores)
        config = self._config_for(answered.problem.block)
        group = make_group(answered.problem, answered.answers, scores, config.for_set(key))
        return _in_terms_of(config, key, group)

    def _start_episodes(self, queue: _Queue) -> None:
        while queue.waiting and queue.running < queue.host.settings.concurrency:
            episode, row = queue.waiting.popleft()
            self._running[queue.host.start({"row": row, "seed": episode.seed})] = episode
            queue.running += 1

    def _ask(self, process: EpisodeProcess, asked: dict[str, Any]) -> None:
        """Queues a call to the model in the engine, or tells the episode why it is refused."""
        try:
            request = self._running[process].ask(asked, process)
        except Exception as error:  # what one episode sends must not end the worker
            process.answer(self._running[process].refuse(asked, error))
        else:
            self._engine.add(request)

    def _end(
        self, process: EpisodeProcess, end: dict[str, Any]
    ) -> Answered[Problem, EpisodeResult] | None:
        """Records an episode's result. Returns all of its problem's, if it was the last."""
        episode = self._running.pop(process)
        for call in episode.unanswered_calls:
            self._engine.cancel((process, call))
        problem, results = episode.problem, self._results[episode.problem]
        results[episode.index] = episode.result(end)
        if len(results) < len(problem.seeds):
            return None
        del self._results[problem]
        in_order = [results[index] for index in sorted(results)]
        return Answered(problem, in_order, reward_batch(problem, in_order))


def _in_terms_of(config: Config, set_key: str, group: Group) -> Group:
    """Gives a group's limits and failures the keys of its own data set, which the user can change.
    Each environment's failures thereby count apart."""
    names = {"environment": config.environment_key(set_key)}
    counts = {names.get(name, name): count for name, count in group.failures.counts.items()}
    errors = {
        names.get(name, name): config.in_terms_of(set_key, error)
        for name, error in group.failures.errors.items()
    }
    samples = list(group.samples)
    for index, sample in enumerate(samples):
        if sample.episode and sample.episode.cut_by:
            cut_by = config.in_terms_of(set_key, sample.episode.cut_by)
            samples[index] = replace(sample, episode=replace(sample.episode, cut_by=cut_by))
    return replace(group, samples=samples, failures=Failures(counts, errors))

"""Playing episodes with scripted replies, through the real processes and the real chat template.

For each data set that has an environment, one episode gets plain replies, and further ones call
each tool once. A failure is a mistake if the run would meet it too. It is a warning if the nodes
may differ from this machine, or if the config expects the environment to fail at times.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from ...cluster.backends import backend_for
from ...config.errors import BadInput
from ...config.schema import Config
from ...data.store import Row, Rows
from ...episodes import faults
from ...episodes.host import EpisodeHost, Packet, close_hosts, start_hosts
from ...episodes.made_up import made_up_arguments
from ...episodes.rows import row_for_user
from ...protocol.clock import awake_time
from ...protocol.exchange.tickets import Block
from ...protocol.run.directory import Facts, Run
from ...rewards.row_check import applies
from ...rollout.engines.base import Completion
from ...rollout.episodes.episode import Episode, EpisodeResult
from ...rollout.episodes.transcript import OverLimit, Prompter
from ...rollout.text import Problem
from .trials import first_rows

_REPLY = "I think that the answer is 42."
_PLAIN_TURNS, _SECONDS_A_SET = 4, 60.0


@dataclass
class Rehearsal:
    """What was found. The prompts and the reports are by the data set's key."""

    first_prompts: dict[str, list[int]] = field(default_factory=dict)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    mistakes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def rehearse(config: Config, model: Path, facts: Facts, tokenizer: Any, rows: Path) -> Rehearsal:
    """Play the first row of each data set that `rows` holds. Raises BadInput with all mistakes."""
    found, hosts = Rehearsal(), start_hosts(config)
    run = cast(Run, SimpleNamespace(model=model, facts=facts))  # all that a prompter reads of one
    try:
        for row in first_rows(rows, 1):
            if row.set_key in hosts:
                row.pictures = {p.name: p for p in Rows(rows, "train").pictures(row)}
                prompter = Prompter(config.for_set(row.set_key), run, tokenizer)
                _SetRehearsal(config, row, hosts[row.set_key], prompter, found).play_all()
    finally:
        close_hosts(hosts)
    if found.mistakes:
        raise BadInput("\n\n".join(found.mistakes))
    return found


class _SetRehearsal:
    """The episodes of one row."""

    def __init__(
        self, config: Config, row: Row, host: EpisodeHost, prompter: Prompter, found: Rehearsal
    ) -> None:
        self._config, self._row, self._host, self._found = config, row, host, found
        self._prompter, self._settings = prompter, prompter.config.environment
        self._chat = prompter.for_episode(row.system, row.template_args).chat
        self._key, self._deadline = (
            config.environment_key(row.set_key),
            awake_time() + _SECONDS_A_SET,
        )
        self._tools: dict[str, bool] = {}
        """Whether each tool that the model was offered has been called."""
        self._last = "before the first reply"

    def play_all(self) -> None:
        with suppress(TimeoutError):
            result, end = self._play(calls_tools=False)
            self._check_rewards(result, end)
            skipped = [*self._tools] if self._settings.has_loop else end.get("untried", [])
            self._found.reports[self._row.set_key] = {
                "data_set": self._row.data_set,
                "split": self._row.set_key.split(".")[1],
                "environment": self._key,
                "turns": len(result.calls),
                "reward": None if result.error else result.reward,
                "tools": [*self._tools],
                "tools_not_called": skipped,
            }
            # An agent's tools are not ours to call: they may be a shell on this machine.
            while not self._settings.has_loop and (left := list(self._tools.values()).count(False)):
                self._play(calls_tools=True)
                if list(self._tools.values()).count(False) == left:
                    break

    def _play(self, calls_tools: bool) -> tuple[EpisodeResult, Packet]:
        """Plays one episode, and notes how it failed. Raises TimeoutError if it is too slow."""
        row, self._last, plain_turns = self._row, "before the first reply", 0
        problem = Problem(Block(0, "train", 0, 1, 0), 0, 0, row, [], [0], [], 1.0, 0)
        episode = Episode(self._prompter, problem, 0, dict(row.pictures))
        process = self._host.start(
            {"row": row_for_user(row, row.pictures, 0), "seed": 0, "is_trial": True}
        )
        while awake_time() < self._deadline:
            for _, asked in self._host.poll(0.1):
                if "end" in asked:
                    return self._conclude(episode, asked["end"]), asked["end"]
                try:
                    if plain_turns >= _PLAIN_TURNS and not self._settings.has_loop:
                        raise OverLimit("the rehearsal has had its", "turns", _PLAIN_TURNS)
                    request = episode.ask(asked, process)
                except Exception as error:
                    process.answer(episode.refuse(asked, error))
                    continue
                self._found.first_prompts.setdefault(row.set_key, request.prompt_ids)
                reply = self._next_reply(asked["tools"], calls_tools)
                plain_turns += "tool_calls" not in reply
                process.answer(episode.answer(request.key[1], self._sampled(reply, asked["tools"])))
        self._host.end(process)
        self._note(False, f"took more than the {_SECONDS_A_SET:g} s that check waits, {self._last}")
        raise TimeoutError

    def _next_reply(self, tools: list[dict[str, Any]], calls_tools: bool) -> dict[str, Any]:
        for function in (tool["function"] for tool in tools):
            if not self._tools.setdefault(name := function["name"], False) and calls_tools:
                arguments = made_up_arguments(function["parameters"])
                self._tools[name] = True
                self._last = f"after the call {name}({json.dumps(arguments):.200})"
                call = {
                    "id": "call",
                    "type": "function",
                    "function": {"name": name, "arguments": arguments},
                }
                return {"role": "assistant", "content": "", "tool_calls": [call]}
        self._last = f"after the reply {_REPLY!r}"
        return {"role": "assistant", "content": _REPLY}

    def _sampled(self, reply: dict[str, Any], tools: list[dict[str, Any]]) -> Completion:
        tokenizer, stops = self._chat.tokenizer, self._prompter.stops
        text = self._chat.reply_text(reply, tools or None)
        stop = tokenizer.eos_token_id if tokenizer.eos_token_id in stops else min(stops)
        ids = [*tokenizer.encode(text, add_special_tokens=False), stop]
        return Completion(ids, [0.0] * len(ids), [0] * len(ids))

    def _conclude(self, episode: Episode, end: Packet) -> EpisodeResult:
        if "fatal" in end:
            end = {"error": end["fatal"], "fault": faults.CERTAIN}
        result = episode.result(end)
        if result.error:
            self._note(self._is_mistake(end, result), f"fails {self._last}:", result.error)
        for name, use in result.tools.items():
            if use.raised:  # made-up arguments may well deserve it
                self._note(
                    False, f"has a tool {name} whose error would count as the model's:", use.error
                )
        return result

    def _is_mistake(self, end: Packet, result: EpisodeResult) -> bool:
        # Without a fault, its process has died or run out of time, as it may on a login node.
        fault = end.get("fault", faults.MACHINE if "error" in end else faults.CODE)
        if self._settings.command and fault == faults.CODE:  # its status does not say why
            fault = faults.MACHINE
        if fault == faults.SERVICE:
            return False
        if fault == faults.MACHINE and not backend_for(self._config).runs_here:
            return False
        return fault == faults.CERTAIN or self._settings.on_failure is None or not result.calls

    def _check_rewards(self, result: EpisodeResult, end: Packet) -> None:
        """Looks for a method that is never called, and for an episode that nothing scores."""
        for name, text in end.get("misnamed", {}).items():
            is_needed = name != "close" and not (name == "reward" and end.get("step_gave_reward"))
            self._note(is_needed, f"has no method {name}:", text)
        config, settings = self._config, self._settings
        has_others = any(applies(reward, self._row) for reward in config.rewards)
        has_others = has_others or bool(settings.scorer or config.distill.teachers)
        if result.error or result.has_given_up or has_others or "reward" in end.get("misnamed", ()):
            return
        if result.reward is None and not end.get("step_gave_reward"):
            # A game may reward only a win, and these replies do not win.
            where = f"  {end['place']}\n" if "place" in end else ""
            why = f"{where}It returned no number, and none of `rewards` applies to the data set."
            self._note(not end.get("has_step", True), "gave no reward:", why)

    def _note(self, is_mistake: bool, what: str, detail: str = "") -> None:
        """Each cause is noted once, though several episodes and data sets may meet it."""
        detail = self._config.in_terms_of(self._row.set_key, detail)
        notes = self._found.mistakes if is_mistake else self._found.warnings
        if not (detail and any(note.endswith(detail) for note in notes)):
            notes.append(
                f"on the first row of {self._row.data_set}, {self._key} {what}\n{detail}".strip()
            )

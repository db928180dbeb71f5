"""A worker's side of episodes in this process: the real engine, processes, rewards and groups."""

import fcntl
import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import torch
from published.layouts import read_tensors

from slurmrl.config.load import load_config
from slurmrl.data.group import Group
from slurmrl.data.preparation.prepare import prepare
from slurmrl.data.store import Row
from slurmrl.episodes.environment import EnvironmentLoop
from slurmrl.episodes.host import EpisodeProcess, close_hosts
from slurmrl.episodes.link import WorkerLink
from slurmrl.episodes.rows import RowHooks
from slurmrl.models.loading import load_model
from slurmrl.protocol.exchange import outcomes
from slurmrl.protocol.exchange.tickets import Block
from slurmrl.rewards.row_check import RewardCheck
from slurmrl.rollout.engines import transformers_engine
from slurmrl.rollout.engines.base import Completion
from slurmrl.rollout.episodes.episode import Episode
from slurmrl.rollout.episodes.transcript import Prompter
from slurmrl.rollout.evaluation import evaluate
from slurmrl.rollout.main import make_producer
from slurmrl.rollout.text import Problem
from slurmrl.trainers.text.batching import to_tree
from slurmrl.trainers.text.policy import Policy

CPU = torch.device("cpu")
GUESTS = {
    "verifiers-0.3": ["verifiers==0.3.1", "sophistry-bench-sprint==0.1.6"],
    "verifiers-0.4": ["verifiers==0.4.0"],
    "openenv": ["openenv==0.10.0"],
}


def guest_python(name):
    """A Python with libraries that conflict with ours. It is made once, inside the tests' own."""
    (folder := Path(sys.prefix, "guests", "_".join(GUESTS[name]).replace("==", "-"))).mkdir(
        parents=True, exist_ok=True
    )
    uv, python = Path(sys.executable).with_name("uv"), folder / "venv/bin/python"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            subprocess.run(
                [uv, "venv", "-q", "--clear", "-p", sys.executable, folder / "venv"], check=True
            )
            subprocess.run([uv, "pip", "install", "-q", "-p", python, *GUESTS[name]], check=True)
            (folder / "done").touch()
    return python


class Stage:
    def __init__(self, folder, model, rows, *overrides, code="", samples=True):
        (folder / "own.py").write_text(code)
        (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        base = {
            "model": {"path": str(model)},
            "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        }
        base |= {"trainer": {"dtype": "float32"}, "rollout": {"max_new_tokens": 120}}
        base |= {"eval": {"samples": 2}}
        (folder / "config.yaml").write_text(json.dumps(base))
        settings = [each.replace("own.py", f"{folder}/own.py") for each in overrides]
        self.config, self.model, self.rows = (
            load_config(folder / "config.yaml", settings),
            model,
            rows,
        )
        (data := folder / "data").mkdir(exist_ok=True)
        self.tokenizer, facts, self.config = prepare(
            self.config, model, data, RewardCheck, hooks=RowHooks(self.config, True)
        )
        self.facts, self.data = facts, data
        if not samples:
            return
        self.engine = transformers_engine.TransformersEngine(
            model, self.config, "float32", CPU, [2]
        )
        self.engine._load(read_tensors(model).items())
        with patch.dict("os.environ", OMP_NUM_THREADS="1"):
            run = SimpleNamespace(model=model, facts=facts)
            self.producer = make_producer(self.config, run, data, self.engine)
        self.prompts, self.sampled = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pool in self.producer._rewards.values():
            pool.close()
        close_hosts(getattr(self.producer, "_hosts", {}))

    @property
    def host(self):
        return self.producer._hosts["data.eval.0"]

    def play(self, script=None):
        """Two episodes of each row, as the trainer would receive them."""
        with self.scripted(script):
            groups = list(evaluate(self.producer, self.facts.rows["eval"], 2))
        sent = outcomes.encode([each.to_outcome(ticket) for ticket, each in enumerate(groups)])
        received = zip(outcomes.decode(sent, "file"), groups, strict=True)
        return [group if each.dropped else Group.from_outcome(each) for each, group in received]

    @contextmanager
    def scripted(self, script):
        """The model's choices are forced, a character at a time. Its log-probs are its own."""
        next_batch, draw, ahead = self.engine._next_batch, transformers_engine._draw, []

        def begin():
            batch = next_batch()
            self.prompts.append(self.text(batch[0].prompt_ids))
            self.sampled.append([])
            said = script(self.prompts[-1]) if script else ""
            ids = [*self.tokenizer.convert_tokens_to_ids(list(said)), 2]
            ahead[:] = [token for token in ids for _ in batch[0].seeds]
            return batch

        def forced(*arguments):
            self.sampled[-1].append(ahead.pop(0) if script else draw(*arguments))
            return self.sampled[-1][-1]

        with (
            patch.object(self.engine, "_next_batch", begin),
            patch.object(transformers_engine, "_draw", forced),
        ):
            yield

    def text(self, ids):
        return self.tokenizer.decode([3 if each < 0 else int(each) for each in ids])

    def policy(self, packs=True):
        policy = Policy(load_model(self.model, "float32", {}), self.config, CPU)
        if not packs:
            policy.stop_packing()
        return policy

    def gap(self, groups, packs=True):
        """The largest, between what the sampler recorded and what the trainer computes."""
        trees = [to_tree(each, each.scored, [0] * len(each.scored)) for each in groups]
        recorded = [p for tree in trees for each in tree.completions for p in each.sampler_logprobs]
        return (self.policy(packs)(trees) - torch.tensor(recorded)).abs().max().item()

    def episode_processes(self):
        (server,) = psutil.Process(self.host._server.pid).children()
        return server.children(recursive=True)


def play_at_once(config, model, tokenizer, reply="ok"):
    """One long episode, with its environment in a thread and an engine that takes no time.

    Returns its problem and its result."""
    facts = SimpleNamespace(stop_token_ids=[2], context_length=None)
    prompter = Prompter(config, SimpleNamespace(model=model, facts=facts), tokenizer)
    problem = Problem(Block(0, "train", 0, 1, 0), 0, 0, Row("go"), [], [0], [], 1.0, 0)
    episode, (ours, theirs) = Episode(prompter, problem, 0, {}), socket.socketpair()
    ids = [*tokenizer.encode(reply, add_special_tokens=False), 2]

    def play():
        link = WorkerLink(theirs)
        try:
            EnvironmentLoop(config.environment)(link, {"prompt": "go"})
        except Exception as error:
            link.result["error"] = str(error)
        link.finish()

    process = EpisodeProcess(0, ours, [])
    process.send({})
    threading.Thread(target=play, daemon=True).start()
    with ours:
        while True:
            for asked in process.read():
                if "end" in asked:
                    return problem, episode.result(asked["end"])
                try:
                    _, made = episode.ask(asked, None).key
                except Exception as error:
                    process.answer(episode.refuse(asked, error))
                else:
                    completion = Completion(ids, [-1.0] * len(ids), [0] * len(ids))
                    process.answer(episode.answer(made, completion))


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def in_turn(*replies):
    return lambda prompt: replies[prompt.count("assistant:") - 1]

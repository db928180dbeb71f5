"""A streaming agent on Anthropic's client, with replies in real chat templates' own forms."""

import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anthropic
import pytest
import real_templates

from slurmrl.config.schema import Config, Environment
from slurmrl.data.store import Row
from slurmrl.episodes.host import EpisodeProcess
from slurmrl.episodes.link import WorkerLink
from slurmrl.episodes.serving.server import ChatServer
from slurmrl.protocol.exchange.tickets import Block
from slurmrl.rollout.engines.base import Completion
from slurmrl.rollout.episodes.episode import Episode
from slurmrl.rollout.episodes.transcript import Prompter, as_sequences
from slurmrl.rollout.text import Problem

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
ARGUMENTS = {"path": "añ亿.py", "line": 7}
CALL = {"id": "c", "type": "function", "function": {"name": "view", "arguments": ARGUMENTS}}
CALLS = {
    "role": "assistant",
    "content": "",
    "reasoning_content": "Let me look.",
    "tool_calls": [CALL],
}
ANSWER = {"role": "assistant", "content": "It is 亿, I think.", "reasoning_content": "Now I know."}


def agent(link, one_call):
    """Returns the blocks of its three replies."""
    server, history, replies = ChatServer(link, []), [{"role": "user", "content": "?"}], []
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, timeout=60, max_retries=0)
    options = {"model": "m", "max_tokens": 999, "system": "s", "thinking": {"type": "adaptive"}}
    options["tools"] = [{"name": "view", "description": "Shows a line.", "input_schema": SCHEMA}]
    options["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": one_call}
    try:
        for _ in range(3):
            with client.messages.stream(messages=history, **options) as stream:
                replies.append(blocks := stream.get_final_message().content)
            used = [block.id for block in blocks if block.type == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": i, "content": "<hat>"} for i in used]
            history += [{"role": "assistant", "content": blocks}]
            history += [{"role": "user", "content": results}]
    finally:
        link.finish()
    return replies


def play(name, model, one_call):
    tokenizer = real_templates.make_tokenizer(name)
    stops = tokenizer.convert_tokens_to_ids(real_templates.stops_of(name))
    facts = SimpleNamespace(stop_token_ids=stops, context_length=None)
    config = Config(environment=Environment(agent="a.py:f", max_tokens=9999))
    prompter = Prompter(config, SimpleNamespace(model=model, facts=facts), tokenizer)
    problem = Problem(
        Block(1, "train", 0, 1, 0), 0, 0, Row("go"), [], [0], [], temperature=1, top=0
    )
    episode, (ours, theirs) = Episode(prompter, problem, 0, {}), socket.socketpair()
    process, script, chat = EpisodeProcess(0, ours, []), [CALLS, CALLS, ANSWER], prompter.chat
    process.send({})
    with ThreadPoolExecutor() as pool, ours:
        replies = pool.submit(agent, WorkerLink(theirs), one_call)
        while "end" not in (asked := process.read()[0]):
            request, reply = episode.ask(asked, process), script.pop(0)
            text = chat.reply_text(reply, asked["tools"])
            text += chat.template.ending_of(reply, chat.own_text(chat.as_taken([reply])[0]))
            ids = []
            for token in [*tokenizer.encode(text, add_special_tokens=False), stops[0]]:
                ids.append(token)
                if token in stops or request.is_done(ids):
                    break
            completion = Completion(ids, [-1.0] * len(ids), [0] * len(ids))
            process.answer(episode.answer(request.key[1], completion))
    return replies.result(), episode.result(asked["end"]), tokenizer


@pytest.mark.parametrize("one_call", [False, True])
@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gptoss"])
def test_calls_and_thoughts_stream_as_blocks_and_make_one_sequence(name, model, one_call):
    (first, second, last), result, tokenizer = play(name, model, one_call)
    for blocks in (first, second):
        assert (blocks[-1].name, blocks[-1].input) == ("view", ARGUMENTS)
        assert "text" not in [block.type for block in blocks]
    assert last[-1].text.strip() == ANSWER["content"]
    assert (first[0].thinking, last[0].thinking) == ("Let me look.", "Now I know.")
    assert len(as_sequences(result.calls)) == 1
    assert tokenizer.decode(result.calls[-1].prompt.to_list()).count("<hat>") == 2

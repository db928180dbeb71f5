"""Episodes of many turns, and what happens at each of their limits."""

import re
import sys
from unittest.mock import patch

import pytest
import tiny_chat
from playing import play_at_once

from slurmrl.config.errors import BadInput
from slurmrl.config.schema import Config, Environment
from slurmrl.episodes.agent import UserAgent
from slurmrl.models.chat.formats import ChatFormat
from slurmrl.rollout.episodes.transcript import as_sequences

WORLD = """
from PIL import Image

class World:
    def __init__(self, says="'on'", reward=0):
        self.says, self.given = says, reward

    def step(self, reply):
        return eval(self.says), self.given, False
"""
NUMBERED = tiny_chat.TEMPLATE.replace("{{ m.role }}", "{{ loop.index }}{{ m.role }}")


@pytest.fixture
def play(tmp_path, model):
    (tmp_path / "world.py").write_text(WORLD)

    def result(template=tiny_chat.TEMPLATE, **settings):
        environment = Environment(f"{tmp_path}/world.py:World", **settings)
        tokenizer = tiny_chat.make_tokenizer(template)
        return play_at_once(Config(environment=environment), model, tokenizer)[1]

    return result


def test_a_turn_costs_only_what_it_adds(play):
    with patch.object(ChatFormat, "render", autospec=True, side_effect=ChatFormat.render) as render:
        result = play(max_turns=1100, max_tokens=50_000)
    assert (len(result.calls), result.cut_by) == (1100, "environment.max_turns")
    assert sum(len(call.args[1]) for call in render.call_args_list) < 10 * 1100
    assert len({id(call.tokens._items) for call in result.calls}) == 1
    assert len(as_sequences(result.calls)) == result.calls[-1].first_reply_index == 1


@pytest.mark.parametrize("template", [tiny_chat.TEMPLATE, NUMBERED], ids=["plain", "numbered"])
def test_each_prompt_is_what_the_whole_history_would_give(play, template):
    last = play(template, max_turns=12).calls[-1]
    tokenizer = tiny_chat.make_tokenizer(template)
    options = {"add_generation_prompt": True, "tokenize": False}
    whole = tokenizer.apply_chat_template(last.messages.to_list(), **options)
    numbered_reply = r"\d+(?=assistant)"  # only a reply that has been given has a number
    assert tokenizer.decode(last.prompt.to_list()) == re.sub(numbered_reply, "", whole)


@pytest.mark.parametrize(
    "says", ["'on'", "'x' * 9999", "[{'role': 'user', 'content': ''}] * 9999", "'x' * 272"]
)
def test_running_out_of_tokens_is_named(play, says):
    result = play(max_turns=99, max_tokens=300, args={"says": says})
    assert (result.cut_by, result.error) == ("environment.max_tokens", None)


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ({"reward": 2e14}, "its turns' rewards add up to 1.6e+15"),
        ({"says": "[Image.new('L', (1, 1))] * 1025"}, "more images than the limit of 1,024"),
        ({"says": "[{'role': 'user', 'a': eval('[' * 70 + ']' * 70)}]"}, "limit of 64 levels"),
    ],
    ids=["sum", "images", "nesting"],
)
def test_an_environment_past_a_limit_fails_by_name(play, args, error):
    assert error in play(args=args).error


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("while True: print('x' * 9999)", "printed more than the limit of 64 MiB"),
        ("print('{' + ' ' * (1 << 20) + '}')", "last line is longer than the limit of 1 MiB"),
    ],
    ids=["endless", "long line"],
)
def test_a_commands_output_is_limited(program, error):
    with patch.dict("os.environ"), pytest.raises(BadInput, match=error):
        UserAgent(Environment(command=[sys.executable, "-Sc", program]))._run_command({})

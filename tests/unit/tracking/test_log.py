"""Reading logs that crashes, NFS and bad disks have been at."""

import json
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slurmrl.tracking import log
from slurmrl.tracking.log import Tail, backwards, from_step

JUNK = [b"", b"3", b"[]", b"{}", b'{"step": "4"}', b'{"step": null}', b'{"step": 1', b"\xff\xfe"]
JUNK += [b"[" * 9999, b'{"step": ' + b"9" * 5000 + b"}", bytes(70), b'{"step": 1\0\0\0002}']


def test_a_tail_waits_for_whole_lines(tmp_path):
    path = tmp_path / "log"
    tail = Tail(path)
    assert list(tail.records()) == []
    path.write_bytes(b'{"a": 1}\n\0\0\0\0: 2}\n')
    assert list(tail.records()) == [{"a": 1}]
    path.write_bytes(b'{"a": 1}\n{"a": 2}\n{"a"')
    assert list(tail.records()) == [{"a": 2}]
    assert list(tail.lines(is_last_call=True)) == [b'{"a"']


def test_a_hole_never_joins_two_records_into_a_third(tmp_path, caplog):
    lines = b'{"step": 1, "loss": 1\0\0\0005}\n{"step": 3, \0\0{"step": 5}\n{"step": 6}\n'
    (path := tmp_path / "log").write_bytes(lines)
    assert list(Tail(path).records("step")) == [{"step": 5}, {"step": 6}]
    assert caplog.messages == [f"{path} has a damaged line, which is left out"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log"


@settings(max_examples=60)
@example([(1, 0), b"x" * 20_000, (1, 0)], 2)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 300)) | st.sampled_from(JUNK)),
    st.integers(0, 9) | st.just(math.inf),
)
def test_every_reader_finds_the_sound_records_and_no_others(path, items, first):
    sound, lines, step = [], [], 0
    for item in [*items, (1, 0)]:
        if isinstance(item, tuple):
            sound.append({"step": (step := step + item[0]), "text": "x" * item[1]})
        lines.append(json.dumps(sound[-1]).encode() if isinstance(item, tuple) else item)
    path.write_bytes(b"\n".join([*lines, b'{"step": 99, "te']))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "_BLOCK_BYTES", 64)
        patch.setattr(log, "MOST_LINE_BYTES", 8000)
        assert list(Tail(path).records("step")) == sound
        assert list(backwards(path, "text")) == sound[::-1]
        assert list(from_step(path, first)) == [each for each in sound if each["step"] >= first]

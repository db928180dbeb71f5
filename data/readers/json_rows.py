"""Rows from JSON: one object after another, or arrays of them, without holding the whole file."""

import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import IO, Any

from ...config.errors import BadInput
from ...config.limits import ROW_BYTES, ROW_TOO_LARGE, TOO_DEEP
from ...config.text import decode

_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
FIELD_ADVICE = "If the rows are a list inside one object, name its key: args: {field: KEY}"


def read_json(
    file: IO[bytes], name: str, field: str | None = None, encoding: str | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield each row after its file and line. `field` is the key of an outer object's array."""
    reader = _JsonStream(file, name, encoding)
    if field is not None:
        yield from reader.rows_under(field)
    while reader.peek():
        yield from reader.rows()


class _JsonStream:
    """A window on the file's text, from which the standard decoder takes one value at a time.

    Streaming parsers such as ijson refuse NaN, which pandas and Python write, and name no line.
    """

    def __init__(self, file: IO[bytes], name: str, encoding: str | None) -> None:
        self._pieces, self._name = decode(file, name, encoding, self._next_piece), name
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)

    def peek(self) -> str:
        """Skip white space and return the next character, or the empty string at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> tuple[str, Any]:
        """Take one whole value, reading more text until it parses or is too large for a row."""
        self.peek()
        where = self._where()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                # A number may go on, also after a `.` or an `e+` that is not yet part of it.
                if end < len(self._text) - 2 or not self._read_more():
                    self._move(end)
                    return where, value
            except json.JSONDecodeError as error:
                # An error near the end may be only a token that the window cuts in two.
                may_go_on = error.pos > len(self._text) - 12 or "Unterminated" in error.msg
                if may_go_on and len(self._text) - self._at > ROW_BYTES:
                    raise BadInput(f"{where}: {ROW_TOO_LARGE}. {FIELD_ADVICE}") from None
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (may_go_on and self._read_more()):
                    place = "" if line == self._line else f" on line {line}"
                    problem = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadInput(f"{where}: not valid JSON ({problem}{place})") from None
            except RecursionError:
                raise BadInput(f"{where}: {TOO_DEEP}") from None
            except ValueError as error:
                raise BadInput(f"{where}: {error}") from None

    def rows(self) -> Iterable[tuple[str, Any]]:
        """Take the items of the next value if it is an array, and else the value itself."""
        return self.items() if self.peek() == "[" else [self.value()]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Take an array, one item at a time."""
        self._expect("[")
        while self.peek() != "]":
            yield self.value()
            if self.peek() != "]":
                self._expect(",")
        self._expect("]")

    def rows_under(self, field: str) -> Iterator[tuple[str, Any]]:
        """Take an object, and yield the items of the array under its key `field`."""
        self._expect("{")
        names = []
        while self.peek() != "}":
            names.append(self.value()[1])
            self._expect(":")
            if names[-1] == field:
                yield from self.items()
            else:
                deque(self.rows(), maxlen=0)  # skips a long array without holding it
            if self.peek() != "}":
                self._expect(",")
        self._expect("}")
        if field not in names:
            shown = f"{names!s:.500}"
            raise BadInput(f"{self._name}: no key {field!r}, which args.field asks for, in {shown}")

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            instead = repr(found) if found else "the end"
            raise BadInput(f"{self._where()}: not valid JSON ({instead} in place of {character!r})")
        self._at += 1

    def _where(self) -> str:
        return f"{self._name}, line {self._line}"

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _next_piece(self, text: IO[str]) -> str:
        """Read enough to quadruple the window, so that a long row is parsed only a few times."""
        held = len(self._text) - self._at
        return text.read(max(_CHUNK, min(3 * held, ROW_BYTES + 1 - held)))

    def _read_more(self) -> bool:
        if more := next(self._pieces, ""):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        repeated, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ValueError(f"{repeated!r} is given twice")
    return row

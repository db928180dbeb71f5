"""The built-in rewards that only read the completion."""

import re
from dataclasses import dataclass, field

from ..config.errors import BadInput
from ..data.store import Row, prompt_text
from ..models.chat import thoughts
from .batch import Batch, Builtin, Result, after_thinking
from .math.answer import check_answer, expected_answer, is_right
from .math.boxes import final_boxes, find_boxes
from .math.equality import SYMPY_SECONDS

_MARKUP = r"""(?:[\s*_$"'`(\[]|\\[(\[]|\\(?:text|textbf|mathrm|mathbf)\{|(?i:option|choice)\b)*"""
_LETTER = rf"""{_MARKUP}([A-Za-z])(?!\w|'\w)(?:[*_$"'`)\]}}]|\\[)\]])*"""
# `A` and `I` are also words, so one that runs on into a sentence is no choice.
_NO_WORD = r"(?:(?<=[^aAI])|(?![ \t]+(?!because)\w))"
_HEDGE = rf"\s*(?:,|/|or\b|and\b)(?>{_MARKUP}[A-Z]\b){_NO_WORD}"
_CHOICE = re.compile(rf"(?>{_LETTER})(?:({_HEDGE})|{_NO_WORD})")
_ANNOUNCED = r"(?i)(?:answer|option|choice)[\s*]*(?:is\b:?|:)|####"


@dataclass
class Exact(Builtin):
    """Gives 1 if the final text is the row's answer, apart from white space at either end."""

    ignore_case: bool = False
    needs_answer = True

    def reading(self, row: Row) -> str:
        return f"the text {_answer(row).strip()}"

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        return _same(_final(text, row), _answer(row), self.ignore_case)


@dataclass
class Math(Builtin):
    """Gives 1 if the final answer equals the row's as mathematics."""

    needs_answer = True

    def check(self, row: Row) -> None:
        check_answer(_answer(row), prompt_text(row.prompt))

    def reading(self, row: Row) -> str:
        return " and ".join(map(str, expected_answer(_answer(row))))

    def extra_seconds(self, count: int) -> float:
        return 2 * SYMPY_SECONDS * count  # a tower of powers is wrong, and no failure of ours

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        is_whole = has_ended or _is_tagged(text, row)
        return is_right(_final(text, row), _answer(row), prompt_text(row.prompt), is_whole)


@dataclass
class Regex(Builtin):
    """Gives 1 if the pattern is found. Its group `answer`, if any, must hold the row's answer."""

    pattern: str
    ignore_case: bool = False

    def __post_init__(self) -> None:
        flags = re.DOTALL | (re.IGNORECASE if self.ignore_case else re.NOFLAG)
        try:
            self._pattern = re.compile(self.pattern, flags)
        except re.error as error:
            raise BadInput(f"the pattern is no regular expression: {error}") from None
        self.needs_answer = "answer" in self._pattern.groupindex

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        matches = list(self._pattern.finditer(text))
        if not (matches and self.needs_answer):
            return bool(matches)
        last, given = matches[-1], matches[-1]["answer"] or ""
        if not has_ended:  # the rest of the pattern is what marks an answer as final
            is_marked = last[0].strip() != given.strip()
            if not is_marked or last.end("answer") == len(text) or not after_thinking(text, row):
                return 0.0
        return _same(given, _answer(row), self.ignore_case)


@dataclass
class MultipleChoice(Builtin):
    """Gives 1 if the chosen letter is the row's. `first_index` is the number that stands for A."""

    first_index: int | None = None
    needs_answer = True

    def check(self, row: Row) -> None:
        self._expected(row)

    def reading(self, row: Row) -> str:
        return f"the choice {self._expected(row)}"

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        return _choice(_final(text, row), has_ended or _is_tagged(text, row)) == self._expected(row)

    def _expected(self, row: Row) -> str:
        answer = _answer(row).strip()
        if found := re.fullmatch(r"\(?([A-Za-z])[).]?", answer):
            return found[1].upper()
        if not answer.isdecimal():
            raise BadInput(f"multiple_choice needs a letter as the answer, not {answer!r:.60}")
        if self.first_index is None or not 0 <= int(answer) - self.first_index < 26:
            raise BadInput(f"the answer is {answer}. Say which number means A: args.first_index")
        return chr(ord("A") + int(answer) - self.first_index)


@dataclass
class Format(Builtin):
    """Gives 1 if the text is the `tags` in order, each once and not empty."""

    tags: list[str] = field(default_factory=lambda: ["think"])

    def __post_init__(self) -> None:
        if not self.tags or not all(re.fullmatch(r"[\w-]+", tag) for tag in self.tags):
            raise BadInput("tags must be names without brackets, such as [think, answer]")

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        text = thoughts.OPEN + text if row.is_thinking else text
        before, *parts = re.split(f"(</?(?:{'|'.join(self.tags)})>)", text)
        marks, texts = parts[::2], [part.strip() for part in parts[1::2]]
        if before.strip() or marks != [f"<{end}{tag}>" for tag in self.tags for end in ("", "/")]:
            return 0.0
        ends_in_reply = self.tags[-1] == "think"
        return all(texts[::2]) and not any(texts[1:-1:2]) and bool(texts[-1]) == ends_in_reply


@dataclass
class Length(Builtin):
    """Gives 0 up to `free` tokens, and from there a penalty that reaches -1 at `limit`."""

    limit: int
    free: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.free < self.limit:
            raise BadInput(f"free must be from 0 to below the limit, {self.limit}")

    def __call__(self, batch: Batch) -> Result:
        shares = [(self.free - len(ids)) / (self.limit - self.free) for ids in batch.token_ids]
        return Result([max(-1.0, min(0.0, share)) for share in shares])


def _answer(row: Row) -> str:
    """Return the answer as text. pandas makes 42.0 of 42 wherever a column has a gap."""
    is_whole = isinstance(row.answer, float) and row.answer.is_integer()
    return str(int(row.answer) if is_whole else row.answer)


def _final(text: str, row: Row) -> str:
    """Return what follows the thought, or of that the last `<answer>` if there is one."""
    text = after_thinking(text, row)
    _, opened, rest = text.rpartition("</answer>")[0].rpartition("<answer>")
    return rest if opened else text


def _is_tagged(text: str, row: Row) -> bool:
    """Return whether the last `<answer>` is closed, and so is whole even if the text is not."""
    _, opened, rest = after_thinking(text, row).rpartition("<answer>")
    return bool(opened) and "</answer>" in rest


def _choice(text: str, has_ended: bool) -> str | None:
    """Return the letter in the last box, else after the last "answer is", else at the start."""
    if boxes := find_boxes(text):
        letters = {_letter(_CHOICE.match(content)) for content in final_boxes(text, boxes)}
        return letters.pop() if len(letters) == 1 else None
    starts = [mark.end() for mark in re.finditer(_ANNOUNCED, text)]
    is_list = re.search(r"(?m)^[^\w\n]*+A[.)].*+\n\W*+B[.)]", text)  # the options, restated
    # A letter alone counts even without an end, since one token may be all that was allowed.
    if not is_list and (has_ended or re.fullmatch(r"\W*[A-Za-z]\W*", text)):
        starts.insert(0, 0)
    found = next(filter(None, (_CHOICE.match(text, start) for start in reversed(starts))), None)
    if found and not has_ended and text.startswith("?", found.end()):
        return None
    return _letter(found)


def _letter(found: re.Match[str] | None) -> str | None:
    """Return the letter that `_CHOICE` matched, or None for a hedge such as "B or C"."""
    return found[1].upper() if found and not found[2] else None


def _same(given: str, expected: str, ignore_case: bool) -> bool:
    if ignore_case:
        given, expected = given.casefold(), expected.casefold()
    return given.strip() == expected.strip()

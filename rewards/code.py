"""The `code` reward, which runs generated Python against unit tests, or inputs and outputs."""

import math
import re
import textwrap
from dataclasses import dataclass

from ..config.errors import BadInput
from ..data.store import Row
from ..protocol.clock import awake_time
from ..runtime.sandbox.launch import Sandbox
from .batch import Builtin, after_thinking
from .code_cases import cases_of, code_prompt


@dataclass
class Code(Builtin):
    """Gives 1 if the program passes all the row's tests, or with `partial` their share."""

    tests_key: str = "tests"
    partial: bool = False
    seconds: float = 10.0
    memory_mb: int = 1024
    output_mb: int = 16
    isolate: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf or self.output_mb < 1 or self.memory_mb < 64:
            raise BadInput("seconds and output_mb must be more than 0, and memory_mb at least 64")

    def check(self, row: Row) -> str | None:
        if any(case.tests and case.tests.share_process for case in cases_of(row, self.tests_key)):
            return "these tests must share the program's process, where a program can fool them"
        return None

    def start(self, deadline_seconds: float) -> None:
        self._sandbox = Sandbox(self.memory_mb << 20, self.output_mb << 20, self.isolate)

    def extra_seconds(self, count: int) -> float:
        return self.seconds * count

    def score(self, text: str, row: Row, has_ended: bool = True) -> float:
        fences = after_thinking(text, row).count("```")
        if not has_ended and (not fences or fences % 2):
            return 0.0  # only a closed block is final, and one more that is begun takes it back
        cases, passed = cases_of(row, self.tests_key), 0
        program = _program(after_thinking(text, row), row, bool(cases[0].tests))
        deadline = awake_time() + self.seconds
        for case in cases if program.strip() else ():
            if (seconds := deadline - awake_time()) <= 0:
                break
            run = self._sandbox.execute(program, case.tests, case.stdin, seconds)
            if run.ended_well and (case.output is None or _same_lines(run.output, case.output)):
                passed += 1
            elif not self.partial:
                break
        return passed / len(cases) if self.partial else float(passed == len(cases))


def _same_lines(*outputs: str) -> bool:
    """Compare two outputs, ignoring white space around the whole and at the ends of lines."""
    given, expected = ([line.rstrip() for line in text.strip().splitlines()] for text in outputs)
    return given == expected


def _program(text: str, row: Row, has_tests: bool) -> str:
    """Extract the last block that is marked as Python, else the last block, else all the text."""
    blocks = re.findall(
        r"```[ \t]*+(\w*+)[^\n`]*+\n(.*?)(?:```(?!`)(?=[ \t]*(?:\n|<|\Z))|\Z)", text, re.S
    )
    marked = [code for language, code in blocks if language.lower().startswith("py")]
    programs = marked or [code for _, code in blocks] or [text]
    # Unit tests need a definition, and not the example of its use that follows.
    defining = [p for p in programs if has_tests and re.search(r"(?m)^[ \t]*(def|class) ", p)]
    program, name = (defining or programs)[-1], row.columns.get("entry_point")
    start = str(row.columns.get("prompt"))
    if not (program.strip() and code_prompt(row)):
        return textwrap.dedent(program)
    # As in HumanEval: the prompt has the imports, and perhaps the head of this body.
    return f"{start}\n{textwrap.dedent(program) if f'def {name}(' in program else program}"

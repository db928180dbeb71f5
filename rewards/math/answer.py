"""Finding the final answer of a completion, and that of a row."""

import re
from bisect import bisect_right
from collections.abc import Iterator

from ...config.errors import BadInput
from .boxes import final_boxes, find_boxes
from .equality import same_answer
from .reading import DECIMAL, DOLLAR, LONGEST_ANSWER, Part, read, tidy, without_delimiters
from .units import MAGNITUDES, read_unit

_NUMBER = (
    rf"(?:(?<![a-zA-Z\d)])-)?[${DOLLAR}]?"
    rf"(?:\d+ \d+/\d+|\d+:\d\d(?: ?[ap]\.?m\b)?|{DECIMAL}(?:/\d+)?)"
    rf"(?: ?(?:%|(?i:{'|'.join(MAGNITUDES)})s?\b|[万亿]))*(?:[kKMB]\b)?"
)
_FORMULA = r"\$\$[^$]{1,500}\$\$|\$[^$\n]{1,500}\$(?!\d)|\\\(.{1,500}?\\\)|\\\[.{1,500}?\\\]"
# Anything but a word, an equals sign or the end of a line.
_SYMBOL = r"(?:\\[a-zA-Z]+|(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])|[\d_]|[^\w=\n])"
_BARE_LATEX = r"(?<![^\s=])[^\s=$]{0,40}?(?:\\[a-zA-Z]|[\d)]\^|\d_\{?\d)[^\s=$]{0,200}"
_VALUE = re.compile(rf"(?P<formula>{_FORMULA})|(?P<number>{_NUMBER})", re.DOTALL)
_LISTS = r"\s*(?:,|,?\s*(?:and|or)(?: maybe| perhaps| possibly)?|to)\s*(?:[a-z]\s*=\s*)?|-"
_OR_ANOTHER = re.compile(rf"(?i)[\s$,(]*+(?:\\[)\]])?[\s,(]*+or (?:maybe |perhaps )?({_NUMBER})")
_MARK = re.compile(r"(?i)####(?!#)(?![ \t]*\d+[.)][ \t]+\S)|\banswers?(?: is\b:?| are\b:?|\s*:)")
_SUPPOSES = re.compile(r"(?i)\b(?:maybe|perhaps|if|whether|suppose)\b[^.,\n]*\Z")
_RETRACTS = re.compile(r"(?i)\b(?:wait|actually|mistake|oops)\b|\bno,")
_STATEMENT_END = re.compile(
    r"[\n?#]|[.!](?=\s)|,? (?:because|since|which|as|so)\b|, (?!and |or )[a-zA-Z]+ [a-zA-Z]"
    r"| \((?!or |base )(?=[^()]*(?<![\\a-z])[a-z]{4})"
)
_MISSING = re.compile(
    r"(?i)#[\w/ ]+[!?]?|-?nan|<?n/?a>?|n\.a|nat|null|none|nil|tbd|todo|unknown|missing|error"
    r"|proof|see \w+|i do ?n.t know|[^\w<>=]*|\d{4}-\d\d-\d\d[ T\d:]*"
)
_MOST_WORDS = 4
_ASKS_IN_MAGNITUDE = re.compile(rf"(?i)\b(?:in|how many|number of) ({'|'.join(MAGNITUDES)})s?\b")
_ASKS_FOR_SEVERAL = re.compile(
    r"(?i)\bcommas?\b|\b(?:find|determine|compute|enter|list|give|what are)\b[^.?]{0,30}"
    r"\b(?:all|every|both|two|values|numbers|roots|solutions|lengths|coordinates)\b"
    r"|\bsolve\b[^.?]{0,40}(?:\$|equation)|\b(?:which|what) values\b"
)


def expected_answer(answer: str) -> list[Part]:
    """Read a row's answer, which may be a worked solution that ends in a marked result."""
    return read(tidy(_marked(answer)))


def check_answer(answer: str, question: str) -> None:
    """Raise BadInput if no completion could be graded against this answer."""
    if re.fullmatch(r"-?\d+(?:\.\d+)?", text := _marked(answer)):  # most rows, and quick
        return
    text, is_boxed = tidy(text), "\\boxed" in answer
    bare = without_delimiters(text)
    if not bare and "####" in answer:
        raise BadInput("the answer has nothing after its ####")
    if _MISSING.fullmatch(bare) and not (is_boxed and bare):
        problem = "stands for a missing value. Drop the row, or put a real answer in \\text{}"
    elif re.fullmatch(r"-?(\d{1,3}(\.\d{3})+,\d+|\d+(\.\d{3}){2,}|\d\d?(,\d\d)*,0\d,\d{3})", bare):
        problem = "has separators that math cannot read. Write digits and a decimal point"
    elif re.fullmatch(r"-?\d+,(\d\d?|\d{4,})|-?0,\d+", bare):
        # In LaTeX a decimal comma is `{,}`, so a plain one makes a list.
        if is_boxed or "$" in text or _ASKS_FOR_SEVERAL.search(question):
            return
        one, two = bare.replace(",", "."), bare.replace(",", ", ")
        problem = f"may be one number or two. Write either '{one}' or '{two}'"
    elif re.fullmatch(r"""\[(['"]).*\1\]""", bare):
        problem = "is a list of strings. Join them with commas, in a transform"
    elif len(re.findall(r"(?<!\\)\{", text)) != len(re.findall(r"(?<!\\)\}", text)):
        problem = "has a brace without its partner"
    elif not is_boxed and _is_prose(read(text), text):
        problem = "is prose. End it with the final answer, in \\boxed{} or after ####"
    else:
        return
    raise BadInput(f"math cannot grade against {text.strip()!r:.80}, which {problem}.")


def is_right(completion: str, answer: str, question: str = "", has_ended: bool = True) -> bool:
    """Return whether the completion's final answer equals the row's.

    The final answer is the last box, else what follows a mark such as "Answer:", else the last
    value. If the completion was cut off, only a box or a mark counts.
    """
    if scale := _ASKS_IN_MAGNITUDE.search(question):  # then "7 dozen" is the answer 7
        word = re.compile(rf"(?i)\b{scale[1]}s?\b")
        if is_right(word.sub("", completion), word.sub("", answer), has_ended=has_ended):
            return True
    text, expected = tidy(completion), expected_answer(answer)
    if not expected:
        return False
    if boxes := find_boxes(text):
        contents = final_boxes(text, boxes)
        distinct = list(dict.fromkeys(box.content for box in boxes if box.content))
        if contents and len(contents) < len(distinct) == len(expected):  # a box for each part
            contents = distinct if len(read(", ".join(contents))) < len(expected) else contents
        if hedge := _OR_ANOTHER.match(text, boxes[-1].end):
            contents.append(hedge[1])
        return same_answer([part for box_text in contents for part in read(box_text)], expected)
    given = _announced(text, expected, has_ended)
    if given is None and has_ended:
        given = _unmarked(text.strip(), expected)
    return same_answer(given or [], expected)


def _marked(answer: str) -> str:
    """Return the part of a row's answer that a box or a mark sets apart, or else all of it."""
    if contents := final_boxes(answer, find_boxes(answer)):
        return ", ".join(contents)
    if "####" in answer:
        return answer.rpartition("####")[2].strip().partition("\n")[0]
    marks = list(_MARK.finditer(answer))
    return answer[marks[-1].end() :] if marks else answer


def _is_prose(parts: list[Part], text: str) -> bool:
    words = sum(
        len(part.text.split()) for part in parts if part.kind == "words" and " " in part.text
    )
    return any(part.kind == "prose" for part in parts) or (
        words > _MOST_WORDS and "\\text" not in text
    )


def _announced(text: str, expected: list[Part], has_ended: bool) -> list[Part] | None:
    """Read what follows the last `####`, "Answer:" or "the answer is" that gives a value."""
    for mark in reversed(list(_MARK.finditer(text))[-8:]):
        rest = text[mark.end() :].lstrip()
        display = re.match(r"(?s)\$\$.+?\$\$|\\\[.+?\\\]", rest)
        end = _STATEMENT_END.search(rest, display.end() if display else 0)
        statement, after = (rest[: end.start()], rest[end.start() :]) if end else (rest, "")
        if not end and not has_ended:  # `#### 18` may have been on its way to 180
            return None
        before = text[max(0, mark.start() - 40) : mark.start()]
        if mark[0] != "####" and (
            after.startswith("?") or _RETRACTS.search(after) or _SUPPOSES.search(before)
        ):
            return None
        # "Answer:" may also head the whole working, whose first line is not its result.
        is_last = mark[0] == "####" or not re.search(r"\d", after)
        parts = read(statement)
        if not is_last and re.search(r"\d", statement.rpartition("=")[0]):
            continue
        if parts and not any(_is_text(part, expected) for part in parts):
            return parts + ([*read(hedge[1])] if (hedge := _OR_ANOTHER.match(after)) else [])
        if re.search(r"\bor\b", statement) and parts and not _is_text(parts[0], expected):
            return parts
        first = re.match(rf"(?>{_NUMBER})(?=,? [a-zA-Z]{{2}})", statement)
        if first and is_last and "=" not in statement:
            return read(first[0])
    return None


def _is_text(part: Part, expected: list[Part]) -> bool:
    """Return whether a part is only words around the answer."""
    wants_words = any(wanted.kind == "words" for wanted in expected)
    return part.kind == "prose" or (part.kind == "words" and not wants_words)


def _unmarked(text: str, expected: list[Part]) -> list[Part]:
    """Read the whole text if it is one answer, else its last value and those listed with it."""
    if expected[0].kind == "words" and len(expected) == 1:
        wanted = re.escape(expected[0].text)
        opens = rf"{wanted}(?:[.!]|,(?! (?:or|\w+\W*$))|$)"
        closes = rf"(?:\b(?:is|are|it's|be|so)|:) (?:an? )?\W*(?:text\W+)?{wanted}\W*$"
        if re.match(opens, text, re.I) or re.search(closes, text[-LONGEST_ANSWER:], re.I):
            return [] if _RETRACTS.search(text, len(expected[0].text) + 1) else expected
    wants_number = all(part.kind == "number" for part in expected)
    if "\n" not in text and len(text) <= LONGEST_ANSWER:
        parts = read(text)
        if re.fullmatch(rf"{_SYMBOL}++", text) or not (
            wants_number
            or re.match(r"[a-zA-Z][a-z]+ ", text)
            or any(_is_text(part, expected) for part in parts)
        ):
            return parts
    text = text[-LONGEST_ANSWER * 4 :]
    values = list(_values(text, wants_number))
    if not values:
        return []
    start, end = values.pop()
    listed = [text[start:end] + _unit_after(text[end:])]
    runs_on, last_end = re.match(r" [a-z]", text[end:]) and len(expected) == 1, end
    while values:
        between = text[values[-1][1] : start]
        # Neither "in 2020, 18 were sold" nor "it falls from 20 to 18" offers two answers.
        is_apart = (runs_on and between == ", ") or text.endswith("from ", 0, values[-1][0])
        if is_apart or not re.fullmatch(rf"(?: [a-z]+(?= or))?{_LISTS}", between):
            break
        start, end = values.pop()
        if last_end - start > LONGEST_ANSWER:
            return []
        listed.insert(0, text[start:end])
    if re.search(r"(?i)(?:\bnot|n't|(?:more|less|greater|fewer) than)\s*$", text[:start][-20:]):
        return []
    if wants_number:
        listed = [item.rpartition("=")[2] for item in listed]
    return [part for item in listed for part in read(item)]


def _values(text: str, wants_number: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each formula and number in the text."""
    # The 2 of `12 cm^2` is no number.
    text = re.sub(r"(?<=[a-z]{2})\^\{?\d\}?", lambda power: " ".ljust(len(power[0])), text)
    bare = [found.span() for found in re.finditer(_BARE_LATEX, text)]
    covered = 0
    for found in _VALUE.finditer(text):
        start, end = found.span()
        if start < covered:
            continue
        if not found["formula"]:
            place = bisect_right(bare, start, key=lambda span: span[0])
            around = bare[place - 1] if place and start < bare[place - 1][1] else (start, end)
            covered = max(end, around[0] + len(text[slice(*around)].rstrip(".,")))
            yield around[0], covered
        elif any(part.kind == "prose" for part in read(found[0].rpartition("=")[2])):
            for number in re.finditer(_NUMBER, found[0]):  # its dollar signs were prices
                yield start + number.start(), start + number.end()
        elif not wants_number or re.search(r"\d", found[0]):
            yield start, end


def _unit_after(text: str) -> str:
    found = re.match(
        r"°| ?(?:square |cubic )?[a-zA-Z]+(?:/[a-z]+| per [a-z]+)?(?:\^\{?\d\}?)?", text
    )
    return found[0] if found and read_unit(found[0], True) else ""

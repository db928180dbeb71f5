"""Finding the `\\boxed{...}` answers of a text."""

import re
from typing import NamedTuple

_MOST_BOXES = 32
_OPENING = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*(?:(\{)|(-?[\d.]*\d|[A-Za-z]\b)|\Z)")
_BRACE = re.compile(r"(?<!\\)[{}]")
_CORRECTS = r"(?i)\b(?:wait|no|not|actually|rather|sorry|so|thus|hence|therefore|then|which)\b"


class Box(NamedTuple):
    """One box, with its span in the text."""

    content: str | None
    """What is between the braces, or None if the box is never closed."""
    start: int
    end: int


def find_boxes(text: str) -> list[Box]:
    """Return the boxes in order. An empty one only repeats the instruction, and is left out."""
    boxes: list[Box] = []
    for opening in list(_OPENING.finditer(text))[-_MOST_BOXES:]:
        box, depth = Box(opening[2], opening.start(), opening.end()), 1
        for brace in _BRACE.finditer(text, opening.end()) if opening[1] else ():
            depth += 1 if brace[0] == "{" else -1
            if depth == 0:
                box = Box(text[opening.end() : brace.start()].strip(), box.start, brace.end())
                break
        if boxes and box.start < boxes[-1].end:  # of nested boxes, the inner one counts
            boxes.pop()
        if box.content != "":
            boxes.append(box)
    return boxes


def final_boxes(text: str, boxes: list[Box]) -> list[str]:
    """Return the content of the last box and of those listed with it, as in "\\boxed{3} and
    \\boxed{-4}". If the last is never closed there are none: it takes the earlier ones back."""
    contents: list[str] = []
    for place in reversed(range(len(boxes))):
        if (content := boxes[place].content) is None:
            break
        contents.insert(0, content)
        if not place or not _lists(text[boxes[place - 1].end : boxes[place].start]):
            break
    return list(dict.fromkeys(contents))


def _lists(between: str) -> bool:
    """Return whether the text between two boxes lists them, and does not correct or derive one."""
    if len(between) > 80 or re.search(_CORRECTS, between):
        return False
    if re.search(r"(?i)\b(?:or|alternatively)\b", between):
        return True
    if re.search(r"[a-zA-Z]{3}", re.sub(r"\\[a-zA-Z]+", "", between)):
        return bool(re.search(r"[,;]|\band\b", between)) and not re.search(r"\.\s", between)
    return not re.fullmatch(r"[\s$]*(?:=|\\approx|\\[a-zA-Z]*arrow|\\implies).*", between, re.S)

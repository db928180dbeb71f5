"""The `ocr` reward: whether an image shows the text that its prompt asks for."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...config.errors import BadInput, suggest
from ...data.columns import is_empty, look_up
from ...data.store import Row, prompt_text
from .base import ImageReward, Verdict

if TYPE_CHECKING:
    from PIL.Image import Image


def likeness(wanted: str, read: str) -> float:
    """Return 1 if `read` contains `wanted`, and else 1 less the edits between them for each wanted
    character, down to 0. Case and white space do not count."""
    wanted, read = ("".join(text.casefold().split()) for text in (wanted, read))
    if wanted in read:
        return 1.0
    edits = list(range(len(read) + 1))
    for row, letter in enumerate(wanted, 1):
        above, edits = edits, [row]
        for at, other in enumerate(read):
            edits.append(min(above[at] + (letter != other), above[at + 1] + 1, edits[at] + 1))
    return max(0.0, 1 - edits[-1] / len(wanted))


@dataclass(kw_only=True)
class Ocr(ImageReward):
    """Reads the image with PaddleOCR's models, which RapidOCR ships and runs on CPUs. The wanted
    text is in the column `text_key`, or else between the prompt's first double quotes."""

    text_key: str | None = None

    def check(self, row: Row) -> None:
        self._wanted(row)

    def start(self, deadline_seconds: float) -> None:
        try:
            from rapidocr import RapidOCR
        except ModuleNotFoundError as error:
            error.add_note("The reward `ocr` needs: pip install rapidocr onnxruntime")
            raise
        self._reader = RapidOCR(params={"Global.log_level": "error"})

    def look(self, images: "list[Image]", rows: list[Row]) -> list[Verdict]:
        texts = ["".join(self._reader(image).txts or ()) for image in images]
        scores = map(likeness, map(self._wanted, rows), texts)
        return [{"score": score, "acc": float(score == 1)} for score in scores]

    def _wanted(self, row: Row) -> str:
        if self.text_key is None:
            if found := re.search(r'["“]\s*([^"“”\s][^"“”]*)["”]', prompt_text(row.prompt)):
                return found[1]
            raise BadInput("the prompt has no text in double quotes, so ocr needs args.text_key")
        try:
            text = look_up(row.columns, self.text_key)
        except KeyError:
            advice = suggest(self.text_key, row.columns)
            raise BadInput(f"no column {self.text_key!r} for args.text_key. {advice}") from None
        if is_empty(text) or not str(text).strip():
            raise BadInput(f"the column {self.text_key!r} is empty, so any image would pass ocr")
        return str(text)

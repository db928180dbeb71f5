"""The `geneval` reward: a detector's check of objects' counts, colours and positions."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from ...config.errors import BadInput, suggest
from ...data.columns import is_empty
from ...data.store import Row
from .base import ImageReward, Verdict
from .clip import DualEncoder
from .pretrained import load_pretrained, settings_of

if TYPE_CHECKING:
    from PIL.Image import Image

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
COLORS = ("red", "orange", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white")
_DIRECTIONS = {"left of": (0, -1), "right of": (0, 1), "above": (1, -1), "below": (1, 1)}
"""For each relation, the axis and the sign of the offset from the other object."""
_COCO_NAMES = {"computer mouse": "mouse", "tv remote": "remote", "computer keyboard": "keyboard"}
_FORM = "a list of {class, count}, each perhaps with a color, or a position as in [left of, 0]"


class Wanted(NamedTuple):
    """An entry of a row's `include` or `exclude`."""

    name: str
    least: int
    color: str | None = None
    relation: str | None = None
    other: int = 0
    """The index of the earlier entry to which `relation` refers."""


def read_wanted(row: Row, column: str) -> list[Wanted]:
    """Read a column in the form of GenEval's metadata, which a cell may also hold as JSON."""
    entries, wanted = row.columns.get(column), list[Wanted]()
    try:
        if not is_empty(entries) and isinstance(entries, str):
            entries = json.loads(entries)
        for entry in () if is_empty(entries) or entries is None else entries:
            relation, other = entry.get("position") or (None, 0)
            name, color = str(entry["class"]), entry.get("color")
            wanted.append(Wanted(name, int(entry["count"]), color, relation, int(other)))
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
        raise BadInput(f"the column {column!r} must be {_FORM}, not {entries!r:.100}") from None
    for index, each in enumerate(wanted):
        if each.least < 1:
            raise BadInput(f"in {column!r}, a count must be at least 1")
        if each.color not in (None, *COLORS):
            raise BadInput(f"in {column!r}, a color must be one of {', '.join(COLORS)}")
        if each.relation not in (None, *_DIRECTIONS):
            raise BadInput(f"in {column!r}, a position must be one of {', '.join(_DIRECTIONS)}")
        if each.relation and not 0 <= each.other < index:
            raise BadInput(f"in {column!r}, a position must refer to an earlier entry, from 0")
    return wanted


def lies(box: Box, relation: str, other: Box) -> bool:
    """Whether the offset between the centres points that way by more than half of its length,
    after a tenth of the two boxes' sizes is taken off it."""
    axis, sign = _DIRECTIONS[relation]
    offset = [(box[i] + box[i + 2] - other[i] - other[i + 2]) / 2 for i in (0, 1)]
    margin = (box[axis + 2] - box[axis] + other[axis + 2] - other[axis]) / 10
    return sign * offset[axis] - margin > math.hypot(*offset) / 2


def conditions_met(
    row: Row, boxes_of: Callable[[str], list[Box]], color_of: Callable[[str, Box], str]
) -> list[bool]:
    """Test each count, colour and position that the row asks for. `boxes_of` gives a class's
    detections from the surest, and only as many as an entry counts must have its properties."""
    met, matches = [], list[list[Box]]()
    for wanted in read_wanted(row, "include"):
        boxes = boxes_of(wanted.name)[: wanted.least]
        matches.append(boxes := boxes if len(boxes) == wanted.least else [])
        met.append(bool(boxes))
        if wanted.color:
            met.append(bool(boxes) and all(color_of(wanted.name, b) == wanted.color for b in boxes))
        if wanted.relation:
            pairs = [(box, other) for box in boxes for other in matches[wanted.other]]
            met.append(bool(pairs) and all(lies(box, wanted.relation, to) for box, to in pairs))
    # An empty image must earn nothing for what it lacks.
    has_any = any(matches)
    excluded = read_wanted(row, "exclude")
    return met + [has_any and len(boxes_of(each.name)) < each.least for each in excluded]


@dataclass(kw_only=True)
class GenEval(ImageReward):
    """Gives the share of the row's conditions that hold, and as `acc` whether all of them do."""

    path: str
    color_path: str | None = None
    threshold: float = 0.9
    device: str | None = None
    images_a_pass = 8  # a detector enlarges them

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.threshold < 1:
            raise BadInput("threshold must be at least 0, and below 1")

    def check_models(self, key: str) -> bool:
        self._read_classes(f"{key}.path")
        if self.color_path:
            DualEncoder.check(self.color_path, f"{key}.color_path")
        return True

    def check(self, row: Row) -> None:
        if not (included := read_wanted(row, "include")):
            raise BadInput(f"geneval needs the column 'include': {_FORM}")
        for each in included + read_wanted(row, "exclude"):
            if self._label(each.name) not in self._classes:
                advice = suggest(each.name, self._classes)
                raise BadInput(f"geneval's detector knows no class {each.name!r}. {advice}")
            if each.color and not self.color_path:
                raise BadInput("the row asks for a color, so geneval needs args.color_path")

    def start(self, deadline_seconds: float) -> None:
        from transformers import AutoModelForObjectDetection

        detector = load_pretrained(AutoModelForObjectDetection, self.path, self.device)
        self._model, self._processor = detector
        if self.color_path:
            self._encoder = DualEncoder(self.color_path, self.device)

    def look(self, images: "list[Image]", rows: list[Row]) -> list[Verdict]:
        import torch

        inputs = self._processor(images=images, return_tensors="pt").to(self._model.device)
        with torch.inference_mode():
            outputs = self._model(**inputs)
        sizes = [(image.height, image.width) for image in images]
        detected = self._processor.post_process_object_detection(outputs, self.threshold, sizes)
        verdicts = []
        for image, row, found in zip(images, rows, detected, strict=True):
            met = conditions_met(row, partial(self._boxes, found), partial(self._color, image))
            verdicts.append({"score": fmean(met), "acc": float(all(met))})
        return verdicts

    def _read_classes(self, key: str) -> list[str]:
        settings = settings_of(self.path, key, ("ForObjectDetection",), "an object detector")
        return list(settings.get("id2label", {}).values())

    @cached_property
    def _classes(self) -> list[str]:
        return self._read_classes("geneval's args.path")

    def _label(self, name: str) -> str:
        return name if name in self._classes else _COCO_NAMES.get(name, name)

    def _boxes(self, found: dict[str, Any], name: str) -> list[Box]:
        order, names = found["scores"].argsort(descending=True), self._model.config.id2label
        pairs = zip(found["labels"][order].tolist(), found["boxes"][order].tolist(), strict=True)
        return [box for label, box in pairs if names[label] == self._label(name)]

    def _color(self, image: "Image", name: str, box: Box) -> str:
        left, top, right, bottom = map(round, box)
        crop = image.crop((left, top, max(right, left + 4), max(bottom, top + 4)))
        captions = [f"a photo of a {color} {name}" for color in COLORS]
        return COLORS[int(self._encoder.cosines([crop], captions).argmax())]

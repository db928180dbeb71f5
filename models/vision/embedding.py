"""The decoder's inputs, for token ids among which pictures' features stand."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from ...config.buffers import FEATURE_CACHE_BYTES
from ..families import family_of
from ..images import Picture
from ..loading import capped
from . import Vision, decode_features

_ALL = slice(None)


class Shown(NamedTuple):
    """A prefix, the branches that each go on from it, and the pictures that their ids number."""

    pictures: Sequence[Picture]
    prefix: np.ndarray
    branches: Sequence[np.ndarray] = ()


class _Seen(NamedTuple):
    """What the tower made of one picture, and its preprocessor's `coordinates` for it."""

    hidden: torch.Tensor
    coordinates: np.ndarray | None


class Embedder:
    """Makes the keyword arguments of a model's decoder.

    A picture goes through the tower once a call, however often it is shown. A tower that trains
    runs in every call, on a blank if need be, so that all ranks have its gradient. A frozen one's
    outputs are kept in host memory, and it runs only for pictures that are new, unless the model
    `is_sharded`, and all ranks must gather its weights together.
    """

    def __init__(self, model: Any, vision: Vision, is_sharded: bool = False) -> None:
        self._model, self._vision, self._is_sharded = model, vision, is_sharded
        self.family: Any = family_of(model.config)
        self._kept: Any = LRUCache(FEATURE_CACHE_BYTES, lambda seen: seen.hidden.nbytes)

    @cached_property
    def is_frozen(self) -> bool:
        """Ask only once it is settled what trains."""
        return not any(p.requires_grad for p in self.family.tower(self._model).parameters())

    def share_with(self, reference: "Embedder") -> None:
        """Lets a frozen copy of the model use the same outputs, if the towers will stay equal."""
        if self.is_frozen:
            reference._kept = self._kept

    def packed(
        self, rows: Sequence[Shown], index: int = 0, count: int = 1
    ) -> tuple[dict[str, Any], list[tuple[int, int]]]:
        """The arguments for one of `count` equal stretches of a row that has all prefixes, each
        followed by its branches. With them come the spans of the whole row which attend both ways
        in the family's `two_way_layers`."""
        ids_N = np.concatenate([part for row in rows for part in (row.prefix, *row.branches)])
        own = slice(index * len(ids_N) // count, (index + 1) * len(ids_N) // count)
        inputs = self._inputs(rows, ids_N[None], np.ones(len(ids_N), int), own)
        edges = np.flatnonzero(np.diff(ids_N < 0, prepend=False, append=False)).tolist()
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        return inputs, spans if self.family.two_way_layers else []

    def padded(
        self,
        ids_BL: np.ndarray,
        pictures: Sequence[Sequence[Picture]],
        mask_BL: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """The arguments for transformers' own attention. Padding on the left needs a mask."""
        rows = [Shown(own, ids) for own, ids in zip(pictures, ids_BL, strict=True)]
        steps_BL = np.ones(ids_BL.shape, int) if mask_BL is None else mask_BL.cpu().numpy().copy()
        inputs = self._inputs(rows, ids_BL, steps_BL.ravel()) | {"attention_mask": mask_BL}
        is_feature_BL = ids_BL < 0
        if self.family.two_way_layers and is_feature_BL.any():
            blocks_BL = np.where(is_feature_BL, np.cumsum(~is_feature_BL, 1), -1)
            inputs["attention_mask"] = self.family.two_way_masks(
                config=self.family.decoder(self._model).config,
                inputs_embeds=inputs["inputs_embeds"],
                attention_mask=mask_BL,
                past_key_values=None,
                position_ids=None,
                block_sequence_ids=self._upload(blocks_BL),
            )
        return inputs

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Applies the head. The whole model would not pass all these arguments to its decoder."""
        return capped(self._model.get_output_embeddings()(hidden), self.family.logit_cap)

    def _inputs(
        self, rows: Sequence[Shown], ids_BL: np.ndarray, steps_N: np.ndarray, own: slice = _ALL
    ) -> dict[str, Any]:
        """For the columns `own`. `steps_N` says how far each token moves the position, if it is no
        feature."""
        pictures, numbers_M, indices_M = _features_of(rows)
        seen = self._see(pictures or [None])
        features_FW = self.family.project(self._model, torch.cat([each.hidden for each in seen]))
        # A row of the tower's output may be a whole tile.
        firsts = np.cumsum([0, *(len(each.hidden) for each in seen)])
        chosen_M = firsts[numbers_M] * (len(features_FW) // firsts[-1]) + indices_M
        axes, is_feature_BL = self.family.position_axes, ids_BL < 0
        offsets_NA = np.zeros((ids_BL.size, axes), int)
        if axes > 1:
            coordinates = np.concatenate([each.coordinates for each in seen])[chosen_M]
            places_M = np.flatnonzero(is_feature_BL)
            offsets_NA[places_M], steps_N[places_M] = coordinates[:, :-1], coordinates[:, -1]
        positions_ABL = (_starts(rows, steps_N) + offsets_NA.T).reshape(axes, *ids_BL.shape)
        chosen_BL = np.zeros(ids_BL.shape, np.int64)
        chosen_BL[is_feature_BL] = chosen_M
        inputs = self.family.decoder_inputs(
            self.family.decoder(self._model),
            self._upload(ids_BL[:, own].clip(0).astype(np.int64)),
            self._upload(is_feature_BL[:, own]),
            features_FW.index_select(0, self._upload(chosen_BL[:, own][is_feature_BL[:, own]])),
        )
        return inputs | {"position_ids": self._upload(positions_ABL[..., own]).squeeze(0)}

    def _see(self, pictures: Sequence[Picture | None]) -> list[_Seen]:
        """None stands for the blank."""
        if not self.is_frozen:
            return self._run_tower(pictures)
        names = {picture: picture.name if picture else "" for picture in pictures}
        found = {p: self._kept[name] for p, name in names.items() if name in self._kept}
        new = [picture for picture in pictures if picture not in found]
        if new or self._is_sharded:
            with torch.no_grad():
                made = self._run_tower(new or [None])
            for picture, seen in zip(new, made, strict=False):
                found[picture], on_host = seen, seen.hidden.to("cpu", copy=True)
                with suppress(ValueError):  # it is larger than the whole cache
                    self._kept[names[picture]] = _Seen(on_host, seen.coordinates)
        device = self._model.device
        return [_Seen(found[p].hidden.to(device), found[p].coordinates) for p in pictures]

    def _run_tower(self, pictures: Sequence[Picture | None]) -> list[_Seen]:
        pixels = [self._vision.pixels(p) if p else self._vision.blank for p in pictures]
        tensors = [{name: self._upload(array) for name, array in each.items()} for each in pixels]
        outputs = self.family.run_tower(self._model, tensors)
        places = (self._vision.preprocessor.coordinates(p, self._model.config) for p in pixels)
        return [*map(_Seen, outputs, places)]

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self._model.device)


def _features_of(rows: Sequence[Shown]) -> tuple[list[Picture], np.ndarray, np.ndarray]:
    """The rows' distinct pictures. For each feature, the number of its own and its index in it."""
    numbers: dict[Picture, int] = {}
    pictures, indices = [], []
    for row in rows:
        ids = np.concatenate([row.prefix, *row.branches]).astype(np.int64)
        picture, index = decode_features(ids[ids < 0])
        used, places = np.unique(picture, return_inverse=True)
        renumbered = [numbers.setdefault(row.pictures[each], len(numbers)) for each in used]
        pictures.append(np.array(renumbered, int)[places])
        indices.append(index)
    return list(numbers), np.concatenate(pictures), np.concatenate(indices)


def _starts(rows: Sequence[Shown], steps_N: np.ndarray) -> np.ndarray:
    """For each token, the sum of the steps before it in its own sequence."""
    lengths = [len(part) for row in rows for part in (row.prefix, *row.branches)]
    parts, starts = iter(np.split(steps_N, np.cumsum(lengths))), []
    for row in rows:
        prefix = next(parts)
        starts.append(prefix.cumsum() - prefix)
        for _ in row.branches:
            steps = next(parts)
            starts.append(prefix.sum() + steps.cumsum() - steps)
    return np.concatenate(starts)

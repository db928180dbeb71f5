"""A Hugging Face model for sequence classification, as a reward."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.errors import BadInput
from ..config.schema import Data
from ..data.store import Row, prompt_text
from ..models.chat.formats import chat_format
from ..models.files import locate_model, weight_files
from ..models.images import text_only
from .batch import Batch, Builtin, Result

_TOKENS_A_PASS = 16384


@dataclass
class RewardModel(Builtin):
    """Gives the model's single output, or the probability of `label` if it has several."""

    path: str
    label: str | int | None = None
    device: str | None = None
    dedicated_processes = 1

    def locate(self, key: str = "the reward model's path") -> tuple[Path, int]:
        """Return the model's folder, downloaded if need be, and the index of the output to use."""
        folder = locate_model(self.path, key)
        try:
            settings = json.loads((folder / "config.json").read_bytes())
        except (OSError, ValueError):
            raise BadInput(f"{folder} holds no model: it has no readable config.json") from None
        weight_files(folder, key)
        # transformers would give any other model a head with random weights.
        if not any("SequenceClassification" in n for n in settings.get("architectures") or []):
            raise BadInput(f"{self.path} is no model for sequence classification")
        count = settings.get("num_labels", 2)
        labels = settings.get("id2label") or {str(i): f"LABEL_{i}" for i in range(count)}
        for index, name in labels.items():
            if self.label in (int(index), name) or (self.label is None and len(labels) == 1):
                return folder, int(index)
        raise BadInput(f"{self.path}: set args.label to one of {', '.join(labels.values())}")

    def check_models(self, key: str) -> bool:
        return bool(self.locate(f"{key}.path"))

    def start(self, deadline_seconds: float) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        folder, self._output = self.locate()
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._chat = chat_format(self._tokenizer, Data())
        self._tokenizer.padding_side, self._tokenizer.truncation_side = "right", "left"
        model, loaded = AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=torch.float32 if device == "cpu" else "auto",
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(loaded["missing_keys"]):
            raise BadInput(f"{self.path} has no weights for {', '.join(missing[:3])}")
        self._model = model.to(device).eval()
        positions = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        self._longest = min(positions, self._tokenizer.model_max_length)

    def __call__(self, batch: Batch) -> Result:
        return self.together([batch])[0]

    def together(self, batches: list[Batch]) -> list[Result]:
        import torch

        encoded = [self._encode(text, batch.row) for batch in batches for text in batch.texts]
        # A decoder finds its last token by the pad id, so without the right one it goes singly.
        pad = self._tokenizer.pad_token_id
        can_pad = pad is not None and pad == self._model.config.pad_token_id
        longest = max(len(item["input_ids"]) for item in encoded)
        size, values = max(1, _TOKENS_A_PASS // longest) if can_pad else 1, []
        for start in range(0, len(encoded), size):
            inputs = self._tokenizer.pad(
                encoded[start : start + size], can_pad, return_tensors="pt"
            )
            with torch.inference_mode():
                logits = self._model(**inputs.to(self._model.device)).logits.float()
            scores = logits.softmax(-1) if logits.shape[-1] > 1 else logits
            values += scores[:, self._output].tolist()
        return Result.per_completion(len(values), values.__getitem__).split(batches)

    def _encode(self, text: str, row: Row) -> Any:
        """Tokenize the exchange in the reward model's chat template, or else as a pair of texts."""
        tokenizer, options = self._tokenizer, {"truncation": True, "max_length": self._longest}
        if tokenizer.chat_template:
            prompt = text_only(row.prompt)
            turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
            begun = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
            turns.append({"role": "assistant", "content": begun + text})
            whole = self._chat.render(turns, "whole")  # as `reward_model` has trained it
            return tokenizer(whole, add_special_tokens=False, **options)
        if tokenizer.sep_token:
            return tokenizer(prompt_text(row.prompt), text, **options)
        return tokenizer(prompt_text(row.prompt) + text, **options)

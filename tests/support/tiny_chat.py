"""Tiny random models that take any text, and in three families also images."""

import json
import string

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from slurmrl.config.schema import Data
from slurmrl.data.conversations import Conversations
from slurmrl.data.prompts import Encoder
from slurmrl.data.store import Row
from slurmrl.episodes.tools import tool_schema

QUESTION = "What is in locker 7?"
# Like Qwen3's, it drops the thoughts of earlier turns.
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:"
    "{% if m.content is string %}{{ m.content.split('</think>')[-1] }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>"]
SPECIAL += ["<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))]
OPENING, CLOSING = '<tool_call>{"name": "locker", "arguments": {"number": ', "}}</tool_call>"
WORDS = [*SPECIAL, *string.printable, "ab"]
TEXT = {
    "vocab_size": len(WORDS) + 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TOWER = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "image_size": 16}
TOWER |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.3}


def make_tokenizer(template=TEMPLATE):
    """It reads "ab" as one token, so text that was sampled as two is not encoded back to those."""
    core = Tokenizer(
        models.BPE({w: i for i, w in enumerate(WORDS)}, [("a", "b")], unk_token="<unk>")
    )
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.add_tokens([OPENING, CLOSING])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **named)


def make_model(folder, template=TEMPLATE):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **TEXT)).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def make_seeing_model(folder, family="idefics3", dtype="float32"):
    torch.manual_seed(0)
    shared = {"text_config": {"model_type": "llama", **TEXT}, "tie_word_embeddings": False}
    if family == "llava":
        tower = {"model_type": "clip_vision_model", **TOWER}
        config = AutoConfig.for_model(family, vision_config=tower, image_token_index=3, **shared)
        images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 16}}
        images["crop_size"] = {"height": 16, "width": 16}
        whole = {"patch_size": 4, "num_additional_image_tokens": 1}
        whole |= {"vision_feature_select_strategy": "default", "processor_class": "LlavaProcessor"}
    else:
        sizes = {"image_token_id": 3, "scale_factor": 2, "pad_token_id": 0}
        config = AutoConfig.for_model(family, vision_config=TOWER, **sizes, **shared)
        name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
        images = {"image_processor_type": f"{name}ImageProcessor", "size": {"longest_edge": 32}}
        images["max_image_size"] = {"longest_edge": 16}
        whole = {"image_seq_len": 4, "processor_class": f"{name}Processor"}
    model = AutoModelForImageTextToText.from_config(config)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(whole))
    return folder


def noise(seed, size=(24, 24)):
    pixels = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def make_caller(folder):
    """Asked the question, it calls `locker` once, and then answers "hat"."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(make_model(folder)), make_tokenizer()

    def locker(number: int):
        pass

    call = {"function": {"name": "locker", "arguments": {"number": 7}}}
    turns = [{"role": "user", "content": QUESTION}]
    turns += [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "hat"}, {"role": "assistant", "content": "hat"}]
    row = Row("", [turns], template_args={"tools": [tool_schema(locker)]})
    (example,) = Conversations(Encoder(tokenizer, Data()), tokenizer, [2], "sft").sequences(row)
    ids, optimizer = (
        torch.tensor([example["token_ids"]]),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    labels = torch.full_like(ids, -100)
    for start, end in example["spans"]:
        labels[0, start:end] = ids[0, start:end]
    for _ in range(40):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return folder

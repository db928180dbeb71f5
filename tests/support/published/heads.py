"""An MTP head the plain way: one sequence at a time, from the tensors of the model's files."""

import re

import torch
from safetensors.torch import load_file, save_file

from . import auto_class, make_published
from .layouts import read_tensors

WITH_HEAD = [
    "glm4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe_lite",
    "nemotron_h",
]  # fmt: skip
_QWEN = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"


def make_learnable(folder, family):
    """A model whose next token depends much on the last, as text does, with a head that is sure of
    its random guesses. From the usual small model, a head could learn little in a few steps."""
    make_published(folder, family, quantization=None)
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if re.search(r"\.(embed_tokens|embeddings)\.", name):
                tensor *= 25
            elif is_stored_head(name) and "norm" in name and not family.startswith("qwen"):
                tensor += 1  # Qwen's norms add it themselves
        save_file(tensors, path, {"format": "pt"})
    return folder


def is_stored_head(name):
    """In the small models, which have two layers if their head is numbered as a further one."""
    return name.startswith(("mtp.", "model.layers.2."))


class PlainHead:
    """A second copy of the model whose decoder has the head's layers in place of its own."""

    def __init__(self, folder, family):
        options = {"dtype": "float32", "attn_implementation": "eager"}
        self.model, copy = (auto_class(family).from_pretrained(folder, **options) for _ in range(2))
        self.stored = {name: tensor.float() for name, tensor in read_tensors(folder).items()}
        self.decoder, self.family = copy.get_decoder(), family
        if family.startswith("qwen"):
            names, layers = _QWEN, {1: "mtp.layers.0."}
        elif family == "nemotron_h":
            names = "0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm"
            names = [f"mtp.layers.{name}" for name in names]
            layers = {2: "mtp.layers.0.", 1: "mtp.layers.1."}
        else:
            names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
            names, layers = [f"model.layers.2.{name}" for name in names], {1: "model.layers.2."}
        *self.inputs, last = (self.stored[f"{name}.weight"] for name in names)
        self.norm = getattr(self.decoder, "norm", None) or self.decoder.norm_f
        self.norm.weight.data = last
        for index, prefix in layers.items():
            layer = self.decoder.layers[index]
            layer.load_state_dict({name: self._read(prefix + name) for name in layer.state_dict()})
        self.decoder.layers = torch.nn.ModuleList(self.decoder.layers[index] for index in layers)
        if family.startswith("qwen"):
            self.decoder.config.layer_types = ["full_attention"]

    @torch.no_grad()
    def logits(self, ids):
        """The head's and the policy's. Row t of each predicts token t + 2."""
        ids = torch.tensor(ids)[None]
        hidden = self.model.get_decoder()(input_ids=ids[:, :-1]).last_hidden_state
        following = self.model.get_input_embeddings()(ids[:, 1:])
        if self.family.startswith(("glm", "deepseek")):
            following[:, 0] = 0
        of_embedding, of_hidden, projection = self.inputs
        normalized = [
            torch.func.functional_call(self.norm, {"weight": weight}, inputs)
            for weight, inputs in ((of_embedding, following), (of_hidden, hidden))
        ]
        joined = torch.cat(normalized, 2) @ projection.T
        states = self.decoder(inputs_embeds=joined, use_cache=False).last_hidden_state
        return self.model.lm_head(states[0, :-1]), self.model.lm_head(hidden[0, 1:])

    def compare(self, trees, temperature):
        """The KL and the overlap at each completion's tokens but the first."""
        found = []
        for tree in trees:
            for completion in tree.completions:
                both = self.logits([*tree.prompt_ids, *completion.token_ids])
                q, p = (
                    (each[len(tree.prompt_ids) - 1 :] / temperature).softmax(1) for each in both
                )
                found.append(torch.stack([(p * (p / q).log()).sum(1), p.minimum(q).sum(1)], 1))
        return torch.cat(found)

    def _read(self, name):
        if not (match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name)):
            return self.stored[name]
        parts = match[2].split("_")
        experts = [[f"{match[1]}.{n}.{part}_proj.weight" for part in parts] for n in range(8)]
        return torch.stack([torch.cat([self.stored[each] for each in own]) for own in experts])

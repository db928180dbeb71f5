"""A model's multi-token prediction (MTP) head, which transformers leaves out as it loads."""

from typing import Any

import torch
from transformers.utils import ContextManagers

from .families import family_of
from .families.mtp import HEAD, MtpLayout


class MtpHead(torch.nn.Module):
    """From the final hidden state at token t and the embedding of token t + 1, makes a state from
    which the model's output layer predicts token t + 2. Its layers are like some of the model's."""

    def __init__(self, decoder: Any, layout: MtpLayout) -> None:
        super().__init__()
        config, width = decoder.config, decoder.config.hidden_size
        norm = getattr(decoder, "norm", None) or decoder.norm_f
        epsilon = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        self.embedding_norm = type(norm)(width, eps=epsilon)
        self.hidden_norm = type(norm)(width, eps=epsilon)
        self.projection = torch.nn.Linear(2 * width, width, bias=False)
        # A layer's class chooses its parts by its index.
        indices = [last_layer_of_kind(decoder, kind) for kind in layout.kinds]
        self.layers = torch.nn.ModuleList(type(decoder.layers[i])(config, i) for i in indices)
        self.norm = type(norm)(width, eps=epsilon)
        self._hides_first_token = layout.hides_first_token

    def forward(
        self, hidden_BLD: torch.Tensor, following_BLD: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """`options` are those that the decoder gives a layer of full attention."""
        if self._hides_first_token:
            following_BLD = following_BLD * (options["position_ids"] != 0)[..., None]
        inputs = self.embedding_norm(following_BLD), self.hidden_norm(hidden_BLD)
        hidden_BLD = self.projection(torch.cat(inputs, 2))
        for layer in self.layers:
            hidden_BLD = layer(hidden_BLD, **options)
        return self.norm(hidden_BLD)


def add_head(model: Any) -> None:
    """Gives a model that has no weights yet its head, in the same state: empty, perhaps sharded."""
    family = family_of(model.config)
    decoder, layout = family.decoder(model), family.text.mtp
    assert layout, "the login node refuses a model without a head"
    with ContextManagers(model.get_init_context(model.dtype, False, False, None)):
        head = MtpHead(decoder, layout)
    decoder.add_module(HEAD, head)


def last_layer_of_kind(decoder: Any, kind: str) -> int:
    """The index of that layer. Only hybrid models say of which kind a layer is."""
    kinds = [getattr(layer, "block_type", "full_attention") for layer in decoder.layers]
    return max(index for index, each in enumerate(kinds) if each == kind)

"""gpt-oss, whose model in vLLM needs a head of keys for each GPU."""

from dataclasses import replace

from .base import PlainAttention
from .mixers import Mixer


class GptOss(PlainAttention):
    @property
    def mixers(self) -> list[Mixer]:
        return [replace(mixer, repeats_keys=False) for mixer in super().mixers]

"""What the trainer and the workers need of a family of image or video generators.

Whatever a family does inside, latents here are float32 and unpacked: [batch, channels, height,
width], with frames before the height in a video. Pixels are uint8, and always [batch, frames,
height, width, 3]. Times run from 1, which is noise, to 0.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...config.errors import BadInput
from ...config.schema import Diffusion
from ..tensors.headers import StoredTensor
from .folder import PipelineFolder

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

    from .flow import Field

Conditioning = dict[str, "Tensor"]
"""All that the transformer is told of one prompt. It has no batch dimension, and its first
dimension may differ from prompt to prompt, so that padding need not be stored."""
Encoders = dict[str, Any]
"""The encoders of prompts and their tokenizers, by their folders' names. Drop this to free them."""


@dataclass(frozen=True)
class Canvas:
    """The size of what is generated, in pixels."""

    height: int
    width: int
    frames: int = 1

    @classmethod
    def of(cls, section: Diffusion) -> Canvas:
        return cls(section.height, section.width, section.frames)


ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
JOINT_ATTENTION = tuple(
    f"attn.{name}" for name in (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
)
"""Where text and image attend together, each through projections of its own."""


class DiffusionFamily(ABC):
    encoder_parts: tuple[str, ...] = ("tokenizer", "text_encoder")
    transformers: tuple[str, ...] = ("transformer",)
    """The parts that train. Together they are the policy."""
    left_out: ClassVar[tuple[str, ...]] = ()
    """Parts of the names of those tensors in their files that the policy does without."""
    lora_targets: ClassVar[tuple[str, ...]] = ATTENTION
    """The ends of the names of the linear modules that get an adapter by default."""
    text_tokens: ClassVar[int] = 512
    """The most that the transformer is given of a prompt. A longer prompt is cut."""
    text_width_key: ClassVar[str] = "joint_attention_dim"
    """Under which the transformer's config has the size of each."""
    makes_video: ClassVar[bool] = False
    has_float32_vae: ClassVar[bool] = False
    """Its makers run the VAE in float32, whatever the other networks' dtype."""
    first_frame: Literal["never", "optional", "required"] = "never"
    """Whether a prompt comes with the image from which its video begins."""
    guardrail: ClassVar[str] = ""
    """What a user must know, if the model's licence asks for a filter that a run does not apply."""

    def __init__(self, folder: PipelineFolder) -> None:
        folder.require(*self.transformers, "vae", "scheduler", *self.encoder_parts)
        self.folder = folder
        self.config = folder.config("transformer")
        self.vae_config = folder.config("vae")

    # What the login node asks.

    @property
    def channels(self) -> int:
        return self.vae_config["latent_channels"]

    @property
    def compression(self) -> int:
        """The pixels along one side of a latent's element."""
        return 2 ** (len(self.vae_config["block_out_channels"]) - 1)

    @property
    def patch(self) -> int:
        """The latent's elements along one side of a token."""
        return self.config["patch_size"]

    @property
    def text_width(self) -> int:
        return self.config[self.text_width_key]

    def latent_shape(self, canvas: Canvas) -> tuple[int, ...]:
        """Of one sample. Raises BadInput for a size that the model cannot generate."""
        if canvas.frames != 1:
            raise BadInput(f"a {self.folder.pipeline} makes images, not {canvas.frames} frames")
        return self.channels, *self._grid(canvas)

    def tokens(self, canvas: Canvas) -> int:
        """How many the transformer makes of one latent."""
        *_, height, width = shape = self.latent_shape(canvas)
        frames = shape[1] if len(shape) == 4 else 1
        return frames * height * width // self.patch**2

    @property
    def policy_parts(self) -> dict[str, str]:
        """Each transformer's folder, by what the policy puts before the names of its tensors."""
        return {f"{part}." if self.transformers[1:] else "": part for part in self.transformers}

    def policy_tensors(self) -> dict[str, StoredTensor]:
        """By the policy's names for them."""
        return {
            prefix + tensor.name: tensor
            for prefix, part in self.policy_parts.items()
            for tensor in self.folder.tensors(part)
            if not any(each in tensor.name for each in self.left_out)
        }

    def _grid(self, canvas: Canvas) -> tuple[int, int]:
        unit = self.compression * self.patch
        if any(side <= 0 or side % unit for side in (canvas.height, canvas.width)):
            raise BadInput(
                f"this model's height and width are multiples of {unit}, "
                f"which {canvas.height} and {canvas.width} are not"
            )
        return canvas.height // self.compression, canvas.width // self.compression

    # The three networks, which are loaded apart because no process needs all of them for long.

    def build_policy(self) -> Any:
        """Without its weights, which `load_policy` reads."""
        return self.folder.build("transformer")

    def load_encoders(self, dtype: Any, device: Any = "cpu") -> Encoders:
        return {
            part: self.folder.load_network(part, dtype, device).requires_grad_(False)
            if "encoder" in part
            else self.folder.load(part)
            for part in self.encoder_parts
        }

    def load_vae(self, dtype: Any, device: Any = "cpu") -> Any:
        import torch

        dtype = torch.float32 if self.has_float32_vae else dtype
        return self.folder.load_network("vae", dtype, device).requires_grad_(False)

    # Prompts.

    @abstractmethod
    def encode_prompts(self, encoders: Encoders, prompts: Sequence[str]) -> list[Conditioning]:
        """One for each prompt, on the encoders' device and in their dtype."""

    def encode_negative(self, encoders: Encoders, prompt: str | None = None) -> Conditioning:
        """What guidance steers away from: this prompt, or else the family's own."""
        return self.encode_prompts(encoders, [prompt or ""])[0]

    def encode_first_frame(
        self, encoders: Encoders, vae: Any, image: Image, canvas: Canvas
    ) -> Conditioning:
        """What to add to a prompt's conditioning, so that its video begins with this image."""
        raise BadInput(f"this {self.folder.pipeline} cannot begin from a first frame")

    # The flow.

    def schedule(self, steps: int, canvas: Canvas) -> list[float]:
        """The `steps + 1` times, from 1 to 0, of the pipeline under diffusers' Euler scheduler."""
        from diffusers import FlowMatchEulerDiscreteScheduler

        config = self.folder.config("scheduler")
        if "flow_shift" in config:  # a multistep solver's, whose steps have no log-prob
            config = {"shift": config["flow_shift"]}
        euler = FlowMatchEulerDiscreteScheduler.from_config(config)
        # Where the shift is dynamic, its logarithm is linear in the number of tokens.
        keys = euler.config
        span = keys.max_image_seq_len - keys.base_image_seq_len
        share = (self.tokens(canvas) - keys.base_image_seq_len) / span
        log_shift = keys.base_shift + share * (keys.max_shift - keys.base_shift)
        euler.set_timesteps(steps, sigmas=self._unshifted_times(steps), mu=log_shift)
        return euler.sigmas.tolist()

    def _unshifted_times(self, steps: int) -> list[float] | None:
        """Those that the pipeline gives its scheduler, if it gives any."""
        return None

    def needs_negative(self, guidance: float) -> bool:
        """Whether this guidance takes a second pass, on the negative prompt."""
        return guidance > 1

    def field(
        self,
        transformer: Any,
        prompts: Sequence[Conditioning],
        guidance: float = 1.0,
        negative: Conditioning | None = None,
    ) -> Field:
        """The guided velocity of a batch with these prompts, one for each sample.

        `transformer` may be wrapped, as by peft or DeepSpeed. It is called once for each velocity,
        guided or not, so that ranks under ZeRO-3 stay in step.
        """
        import torch

        guided = self.needs_negative(guidance)
        if guided:
            if negative is None:
                raise ValueError("guidance needs the negative prompt's conditioning")
            prompts = [*prompts, *({**prompt, **negative} for prompt in prompts)]
        # A few layers stay in float32, so the narrowest weight tells the dtype of the inputs.
        weight = min(transformer.parameters(), key=lambda each: each.element_size())
        batch = _stack(prompts, weight)

        def velocity(latents: Tensor, times: Tensor) -> Tensor:
            if guided:
                latents, times = torch.cat([latents, latents]), torch.cat([times, times])
            predicted = self._predict(transformer, latents.to(weight.dtype), times, batch, guidance)
            if not guided:
                return predicted.float()
            wanted, unwanted = predicted.float().chunk(2)
            return self._guide(wanted, unwanted, guidance)

        return velocity

    @abstractmethod
    def _predict(
        self, transformer: Any, latents: Tensor, times: Tensor, batch: Conditioning, guidance: float
    ) -> Tensor:
        """One pass of the transformer. Only a model that embeds the `guidance` reads it."""

    def _guide(self, wanted: Tensor, unwanted: Tensor, guidance: float) -> Tensor:
        return unwanted + guidance * (wanted - unwanted)

    # Pixels. A VAE's activations dwarf its latents, so it is given one sample at a time.

    def encode_pixels(self, vae: Any, pixels: Tensor) -> Tensor:
        """The most likely latents."""
        import torch

        shift, scale = self._statistics(vae)
        signals = (
            each.to(vae.device).permute(0, 4, 1, 2, 3) / 127.5 - 1 for each in pixels.split(1)
        )
        raw = torch.cat([self._encode(vae, signal.to(vae.dtype)) for signal in signals])
        return (raw.float() - shift) * scale

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        """Pixels, on the CPU."""
        import torch

        shift, scale = self._statistics(vae)
        raw = (latents.to(vae.device) / scale + shift).to(vae.dtype)
        signals = (self._decode(vae, each).float() for each in raw.split(1))
        pixels = [((signal + 1) * 127.5).round().clamp(0, 255).byte() for signal in signals]
        return torch.cat(pixels).cpu().permute(0, 2, 3, 4, 1).contiguous()

    def _statistics(self, vae: Any) -> tuple[Any, Any]:
        """What is subtracted from the VAE's latents, and what they are then multiplied by."""
        return vae.config.get("shift_factor") or 0.0, vae.config.scaling_factor

    def _encode(self, vae: Any, signal: Tensor) -> Tensor:
        """The signal is [batch, 3, frames, height, width], between -1 and 1."""
        return vae.encode(signal.squeeze(2)).latent_dist.mode()

    def _decode(self, vae: Any, raw: Tensor) -> Tensor:
        return vae.decode(raw).sample.unsqueeze(2)


def tokenize(tokenizer: Any, texts: Sequence[str], length: int, device: Any, **options: Any) -> Any:
    """Cut or padded to `length`."""
    options |= {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    return tokenizer(list(texts), max_length=length, **options).to(device)


def unpadded(states: Tensor, masks: Tensor) -> list[Conditioning]:
    """Each prompt's own tokens, with a mask of ones that a batch pads with zeros."""
    return [
        {"text": text[mask], "mask": mask[mask]}
        for text, mask in zip(states, masks.bool(), strict=True)
    ]


def _stack(prompts: Sequence[Conditioning], like: Tensor) -> Conditioning:
    """A batch, on the device of `like` and with its dtype for real numbers. Zeros stand for what
    a prompt lacks, be that tokens or a whole key."""
    from torch.nn.utils.rnn import pad_sequence

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(like if tensor.is_floating_point() else like.device)

    empty = {key: tensor[:0] for prompt in prompts for key, tensor in prompt.items()}
    return {
        key: pad_sequence([moved(each.get(key, empty[key])) for each in prompts], batch_first=True)
        for key in empty
    }

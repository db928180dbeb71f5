"""All networks of a rank: those that train, as one module, and those that are frozen."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...config.errors import Fatal
from ...config.references import matches
from ...config.schema import Config
from ...models.families import shows_images
from ...models.families.mtp import is_of_head
from ...models.loading import load_model
from ...models.trained_weights import CRITIC, trained_weights
from ..parallel import zero
from ..parallel.groups import ALONE, Groups
from ..parallel.learner import Networks
from .agreement import confirm
from .batching import MicroBatch
from .layers.splitting import cut_weights, splits_of
from .mtp import Drafter
from .policy import Network, Policy, Scorer

Outputs = dict[str, torch.Tensor]


class Trained(Networks):
    """The policy or reward model as `main`, with any MTP head, and the critic if there is one."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        dtype: str,
        settings: dict[str, Any],
        device: torch.device,
        resumes: bool = False,
        groups: Groups = ALONE,
    ) -> None:
        """If it `resumes`, it need not read the weights that the checkpoint will replace."""
        super().__init__()
        self._config, images = config, shows_images(config, folder)
        restores = resumes and trained_weights(config).trains_everything

        def load(kind: type[Network]) -> Any:
            scores, defers = kind is Scorer, partial(splits_of, groups)
            mtp = config.mtp.train and not scores
            model = load_model(
                folder, dtype, settings, scores, False, images, device, restores, mtp, defers
            )
            model = cut_weights(groups, trained_weights(config).prepare(model))
            return kind(model, config, device, groups)

        self.main = load(Scorer if config.algorithm.name == "reward_model" else Policy)
        self.critic = load(Scorer) if config.algorithm.has_critic else None
        self._drafter = Drafter(self.main, config) if config.mtp.train else None
        self._freeze()

    def named(self) -> Outputs:
        named = dict(self.main.model.named_parameters())
        critic = self.critic.model.named_parameters() if self.critic else ()
        named |= {CRITIC + name: parameter for name, parameter in critic}
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad}

    def all(self) -> list[Network]:
        return [self.main, *filter(None, [self.critic])]

    def in_backward_order(self) -> list[torch.Tensor]:
        """List what trains, from the last layer to the first. The critic runs first, so is last."""
        parameters = (p for network in self.all() for p in reversed([*network.parameters()]))
        return [parameter for parameter in parameters if parameter.requires_grad]

    def lr_scale(self, name: str) -> float:
        if name.startswith(CRITIC):
            return self._config.critic.lr_scale
        if is_of_head(name):
            return self._config.mtp.lr_scale
        scales = self._config.trainer.lr_scales.items()
        return next((scale for pattern, scale in scales if self._matches(pattern, name)), 1.0)

    def forward(
        self, batch: MicroBatch, ids: Outputs, entropy: bool = False, only: str | None = None
    ) -> Outputs:
        """Return `logprobs`, `values` and what `Drafter` gives, or `only` one of the first two.

        `read_logits` explains `ids` and `entropy`."""
        outputs: Outputs = {}
        scorer = self.main if isinstance(self.main, Scorer) else self.critic
        if scorer is not None and only != "logprobs":
            outputs["values"] = scorer(batch)
        if only == "values" or scorer is self.main:
            return outputs
        if only or not self._drafter:
            return outputs | self._of_policy(batch, ids, entropy)
        with self._drafter.watching() as seen:
            outputs |= self._of_policy(batch, ids, entropy)
        return outputs | self._drafter.compare(batch, seen)

    def _of_policy(self, batch: MicroBatch, ids: Outputs, entropy: bool) -> Outputs:
        if ids or entropy:
            return self.main.read(batch, ids, entropy)
        return {"logprobs": self.main(batch)}

    def _matches(self, pattern: str, name: str) -> bool:
        """Whether it names the parameter, or all the tensors of the files that are part of it."""
        stored = self.main.model.layout.stored_names(name)
        return matches(pattern, name) or bool(stored and all(matches(pattern, n) for n in stored))

    def _freeze(self) -> None:
        trainer, parameters = self._config.trainer, self.main.model.named_parameters()
        named = {name: parameter for name, parameter in parameters if not is_of_head(name)}
        # A pattern may well name a tower that this run has left out.
        left_out = self.main.model.layout.left_out
        for key, patterns in (("freeze", trainer.freeze), ("lr_scales", trainer.lr_scales)):
            for pattern in patterns:
                if not any(self._matches(pattern, name) for name in (*named, *left_out)):
                    example = min(named)
                    raise Fatal(f"trainer.{key}: {pattern} matches no parameter, such as {example}")
        for name, parameter in named.items():
            if any(self._matches(pattern, name) for pattern in trainer.freeze):
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter in named.values()):
            raise Fatal("trainer.freeze leaves nothing to train")


class Frozen(torch.nn.Module):
    """A reference or a teacher. It is sharded and divided like the policy, and so all ranks must
    call it together. On a teacher's node its layers are spread over all the GPUs."""

    def __init__(
        self, config: Config, folder: Path, dtype: str, device: torch.device, groups: Groups = ALONE
    ) -> None:
        super().__init__()
        plain = config.with_values({"trainer.router_balance": 0.0, "trainer.compile": False})
        plain = plain.with_values({"trainer.activation_checkpointing": False})
        plain = plain.with_values({"rollout.router_replay": False})
        is_rank = torch.distributed.is_initialized()
        spreads = not is_rank and device.type == "cuda" and torch.cuda.device_count() > 1
        settings = zero.frozen_settings(dtype) if is_rank and plain.trainer.zero_stage == 3 else {}
        images, defers = shows_images(config, folder), partial(splits_of, groups)
        model = load_model(folder, dtype, settings, False, spreads, images, device, defers=defers)
        cut_weights(groups, model.requires_grad_(False))
        self.policy = Policy(model if spreads else model.to(device), plain, device, groups)
        # In a list, torch does not take the engine for a submodule.
        self._engines = [zero.shard_frozen(self, settings)] if settings else []
        self.eval()
        with zero.as_in_engine(self):
            confirm(self.policy, zero.on_any_rank if is_rank else bool)

    @torch.no_grad()
    def forward(self, batch: MicroBatch, as_logits: bool = False) -> torch.Tensor:
        with zero.as_in_engine(self):
            return self.policy.logits(batch) if as_logits else self.policy(batch)


class Teachers:
    """The models that are distilled from."""

    def __init__(
        self,
        config: Config,
        dtype: str,
        device: torch.device,
        vocabulary: int,
        groups: Groups = ALONE,
    ) -> None:
        self._distill, self._vocabulary = config.distill, vocabulary
        paths = [Path(teacher.path) for teacher in config.distill.teachers]
        self._models = [Frozen(config, path, dtype, device, groups) for path in paths]
        self.packs = all(model.policy.packs for model in self._models)

    @torch.no_grad()
    def __call__(self, batch: MicroBatch) -> Outputs:
        """Return the weighted mean of their log-probs, and for `jsd` their likeliest tokens."""
        outputs: list[Outputs] = []
        for model in self._models:
            if self._distill.loss == "jsd":
                # Models that share a tokenizer may still pad their vocabularies differently.
                policy, logits_PV = model.policy, model(batch, as_logits=True)
                logits_PV = logits_PV[:, : self._vocabulary]
                top_PK = logits_PV.topk(min(self._distill.top_k, logits_PV.shape[1])).indices
                read = policy.read_own(batch, logits_PV, {"teacher": top_PK}, entropy=False)
                ids_TK = policy.places.join(top_PK.int())
                outputs.append({"top": read.pop("teacher"), "ids": ids_TK} | read)
            else:
                outputs.append({"logprobs": model(batch)})
        stacked = {name: torch.stack([o[name] for o in outputs], 1) for name in outputs[0]}
        shares = stacked["logprobs"].new_tensor(self._distill.shares)
        mean_T = (stacked.pop("logprobs") * shares).sum(1)
        return {"teacher": mean_T} | {f"teacher_{name}": tensor for name, tensor in stacked.items()}

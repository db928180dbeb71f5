"""One rank's model and optimizer under DeepSpeed. All ranks call each method together."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from ...config.errors import Fatal
from ...config.schema import Config
from ...models.families.mtp import is_of_head
from ...models.tensors.float32 import float32_copies
from ...models.trained_weights import CRITIC, EMA
from ...runtime.device import compute_dtype, take_peak_bytes
from ..metrics.sums import LossSums, UpdateResult
from . import zero
from .averages import Average
from .clipping import leave_out_of_norm
from .cuts import has_replicas
from .groups import ALONE
from .mesh import Mesh
from .optimizer import make_adamw

MicroBatch = list[Any]
"""What a rank runs in one pass."""
_ALIGNED = 8  # elements of bfloat16, which make 16 bytes


@dataclass
class _Progress:
    """What the parts of an update have added up to so far."""

    sums: LossSums = field(default_factory=LossSums)
    flops: float = 0.0
    ran_out: bool = False
    scale: float = 0.0
    """The gradient in hand is this many times the mean that is wanted."""
    _unit: int = 0

    def add_part(self, weight: int) -> float:
        """Return the factor for a part's loss. The total weight is known only at the end, so all
        are relative to the first part's. An update of one part is therefore never scaled."""
        self._unit = self._unit or weight
        share = weight / (self._unit or 1)
        self.scale += share
        return share


class Networks(torch.nn.Module, ABC):
    """All that a learner trains, as one module whose forward pass is the kind's own."""

    @abstractmethod
    def named(self) -> dict[str, torch.Tensor]:
        """Return the parameters that train, under the names that a checkpoint gives them."""

    @abstractmethod
    def in_backward_order(self) -> list[torch.Tensor]:
        """List the same, about as the backward pass reaches them."""

    def lr_scale(self, name: str) -> float:
        return 1.0


class OneNetwork(Networks):
    """A single model, which stays without dropout."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def named(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def in_backward_order(self) -> list[torch.Tensor]:
        return [*reversed(self.named().values())]


class Learner(ABC):
    """The optimizer and its updates. A kind of policy adds the networks and the loss, and only it
    looks into a micro-batch. `tick` shows the agent that the rank is moving."""

    model: Any
    """The network whose weights are published."""

    def __init__(
        self,
        config: Config,
        model: Path,
        stored_dtype: str,
        device: torch.device,
        tick: Callable[[], None] = lambda: None,
        make_optimizer: Callable[[Iterable[Any]], torch.optim.Optimizer] | None = None,
        resumes: bool = False,
        warms_up: bool = True,
    ) -> None:
        """If it `resumes`, its weights must come from `restoring`, and `warm_up` only then."""
        self.config, self.device, self.tick = config, device, tick
        self.stored_dtype: torch.dtype = getattr(torch, stored_dtype)
        dtype = compute_dtype(config, device.type == "cuda")
        self._rounds_weights = dtype == "float32" != stored_dtype
        settings = zero.training_settings(config, dtype, self._rounds_weights)
        zero.start_deepspeed()
        self.mesh: Mesh = zero.ZeroMesh(config.trainer.degrees)
        groups = self.mesh.groups
        self.networks = self._build(model, dtype, settings, resumes)
        adamw = partial(make_adamw, config.trainer.weight_decay, device, zero.offloads(settings))
        self.optimizer = (make_optimizer or adamw)(self._parameter_groups())
        self.engine = zero.make_engine(self.networks.train(), self.optimizer, settings)
        stage, ranks = self.engine.zero_optimization_stage(), self.mesh.size
        zero.streamline(self.engine, self.networks.in_backward_order())
        if head := [p for name, p in self.networks.named().items() if is_of_head(name)]:
            leave_out_of_norm(self.engine.optimizer, head)
        copies = float32_copies(self.networks).items()
        self._exact = {parameter: exact for parameter, exact in copies if parameter.requires_grad}
        for parameter, exact in self._exact.items():
            self.mesh.restore_state(parameter, "weight", exact)
        trained, decays = self.networks.named().values(), self._decays().items()
        self.averages = {name: Average(self.mesh, trained, decay) for name, decay in decays}
        self._can_give_up_forward = ranks > 1 and stage < 3 and groups == ALONE
        self._progress = _Progress()
        self.has_changed = False
        """The optimizer has begun to change the weights since a caller last cleared this."""
        if warms_up:
            self.warm_up()

    @abstractmethod
    def _build(self, folder: Path, dtype: str, settings: dict[str, Any], resumes: bool) -> Networks:
        """Load the networks, and set `model`. `settings` is DeepSpeed's config."""

    @abstractmethod
    def _loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        """Run a micro-batch through `engine`. An empty one has a loss of 0, but must make the same
        calls, since the other ranks need this one in every collective."""

    @abstractmethod
    def describe(self) -> str:
        """Say for the log what its micro-batches are like."""

    def _decays(self) -> dict[str, Callable[[int], float]]:
        """Name the `averages` to keep, each with the share of itself that it keeps after a step."""
        return {}

    def _check_networks(self) -> None:  # noqa: B027
        """Run what must come before the first step, in which ZeRO-3 records the modules' order."""

    def _begin_part(self, batches: list[MicroBatch]) -> float:
        """Get ready for some of an update's micro-batches. Returns their FLOPs, if known."""
        return 0.0

    def _end_update(self) -> dict[str, float]:
        """Return the metrics that are the same on every rank."""
        return {}

    def parameter_name(self, saved: str) -> str:
        """Today's name of a parameter in a checkpoint, which an older library may have named."""
        return saved

    def unread(self) -> list[tuple[str, torch.Tensor]]:
        """The parameters that were left for a checkpoint to fill, with their names."""
        return []

    def warm_up(self) -> None:
        """Compile and check the networks, and create the optimizer's state. Call this once, before
        any other pass. The weights can be published before it."""
        self._check_networks()
        self.idle_step()
        self.set_optimizer_steps(0)
        if self.engine.zero_optimization_stage() < 3:
            zero.link_optimizer_state(self.engine.optimizer)

    def accumulate(self, batches: list[MicroBatch], divisor: int, weight: int) -> bool:
        """Run a part of the next `update`. Returns False if this rank ran out of memory."""
        self._backward(batches, divisor, weight, is_last_part=False)
        return not self._progress.ran_out

    def update(
        self,
        batches: list[MicroBatch],
        divisor: int,
        lr: float,
        only_critic: bool = False,
        weight: int = 1,
    ) -> UpdateResult:
        """Make one optimizer step on all ranks' summed loss over `divisor`. After calls of
        `accumulate`, it is on the mean of all parts' losses, each with its `weight`.

        If any rank reports that it ran out of memory, no weight has changed.
        """
        for group in self.optimizer.param_groups:
            is_paused = only_critic and not group["of_critic"]
            group["lr"] = 0.0 if is_paused else lr * group["lr_scale"]
        self._backward(batches, divisor, weight, is_last_part=True)
        done, self._progress = self._progress, _Progress()
        had_changed, self.has_changed = self.has_changed, True
        # DeepSpeed divides the gradient by its loss scale before it takes the norm.
        self.engine.optimizer.loss_scale = done.scale or 1.0
        self.engine.step()
        self.engine.optimizer.loss_scale = 1.0
        self.has_changed = had_changed or self.engine.was_step_applied()
        if self._rounds_weights:
            self._round_weights()
        for parameter, exact in self._exact.items():
            exact.copy_(self.mesh.whole_master(parameter))
        return UpdateResult(
            done.sums.with_losses_times(1 / (done.scale or 1)).to_floats(),
            replicated=self._end_update(),
            flops=done.flops,
            peak_bytes=self._take_peak_bytes(),
            grad_norm=float(self.engine.get_global_grad_norm() or 0),
            skipped=not self.engine.was_step_applied(),
            ran_out_of_memory=done.ran_out,
        )

    @torch.no_grad()
    def measure(self, batches: list[MicroBatch]) -> LossSums:
        """Sum the loss and its metrics without training, and under the EMA if there is one."""
        total = LossSums()
        with self.computing_with(EMA):
            for batch in batches:
                self.tick()
                total += self._loss(batch, 1)[1]
        return total.to_floats()

    @contextmanager
    def computing_with(self, average: str) -> Iterator[None]:
        """Put one of the `averages` into the model for a while. Without it, nothing changes."""
        if average not in self.averages:
            yield
            return
        try:
            with self.averages[average].as_master(*self.networks.named().values()):
                self._take_masters()
                yield
        finally:
            self._take_masters()

    @contextmanager
    def reaching(self, parameter: torch.Tensor, part: str) -> Iterator[str]:
        """For a part of a checkpoint, give the one of `STATE_PARTS` that meanwhile holds it."""
        if part in self.averages:
            with self.averages[part].as_master(parameter):
                yield "weight"
        else:
            yield part

    def idle_step(self) -> None:
        """Step without changing a weight. This creates the optimizer's state and copies the master
        weights to the model, for neither of which DeepSpeed has a call."""
        if self.update([[]], divisor=1, lr=0.0).skipped:
            raise Fatal(
                "the model's gradient is not finite even where the loss is 0, so no step could "
                "train it. Check its files for damaged weights, or try trainer.compile=false."
            )

    def published_dtype(self, name: str, tensor: torch.Tensor) -> torch.dtype:
        """The dtype in which the model's files have one of its tensors."""
        return self.stored_dtype if tensor.is_floating_point() else tensor.dtype

    def optimizer_steps(self) -> int:
        return max(int(state["step"]) for state in self.optimizer.state.values())

    def set_optimizer_steps(self, steps: int) -> None:
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def _backward(
        self, batches: list[MicroBatch], divisor: int, weight: int, is_last_part: bool
    ) -> None:
        """Add a part's gradient to the update's. The optimizer's step is left to the caller."""
        progress = self._progress
        share = progress.add_part(weight)
        progress.flops += self._begin_part(batches)
        for index, batch in enumerate(batches):
            self.tick()
            is_last = is_last_part and index == len(batches) - 1
            self.engine.set_gradient_accumulation_boundary(is_last)
            loss, sums = self._forward([] if progress.ran_out else batch, divisor)
            # DeepSpeed averages gradients over the ranks, and the mean over all needs their sum.
            self.engine.backward(loss * (share * self.mesh.size), scale_wrt_gas=False)
            if not is_last:
                self.engine.step()
            if sums is None:
                progress.ran_out = True
            else:
                progress.sums += sums.with_losses_times(share)

    def _forward(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums | None]:
        """Return the loss and its sums, or no sums if this rank ran out of memory.

        Where a forward pass involves no other rank, one that runs out of memory in it can still
        join the others' backward pass, with a gradient that makes all skip the update.
        """
        try:
            return self._training_loss(batch, divisor)
        except torch.OutOfMemoryError:
            if not (batch and self._can_give_up_forward):
                raise
            traceback.print_exc()
        return self._forward([], divisor)[0] * torch.nan, None

    def _training_loss(self, batch: MicroBatch, divisor: int) -> tuple[torch.Tensor, LossSums]:
        return self._loss(batch, divisor)

    def _parameter_groups(self) -> list[dict[str, Any]]:
        """ZeRO lays each group's parameters end to end, and grouped products need theirs aligned.

        So those of an odd size come last. ZeRO-3 joins all groups, so there they get their own. It
        computes with a piece that has no replicas right where that lies, so those come first.
        """
        named, joins_groups = self.networks.named(), self.config.trainer.zero_stage == 3
        is_odd = {name: zero.held_shape(p).numel() % _ALIGNED > 0 for name, p in named.items()}
        groups: dict[tuple[float, bool, object], list[torch.Tensor]] = {}
        for name in sorted(named, key=lambda name: (is_odd[name], has_replicas(named[name]))):
            apart = (
                is_odd[name] and joins_groups,
                is_of_head(name),
                *zero.group_settings(named[name]).values(),
            )
            kind = self.networks.lr_scale(name), name.startswith(CRITIC), apart
            groups.setdefault(kind, []).append(named[name])
        return [
            {"params": members, "lr_scale": scale, "of_critic": of_critic}
            | zero.group_settings(members[0])
            for (scale, of_critic, _), members in groups.items()
        ]

    def _take_peak_bytes(self) -> int:
        if not (peak := take_peak_bytes(self.device)):
            return 0
        # Only the first rank of a row reports, and another may have had the busier experts.
        return int(self.mesh.groups.row.join(torch.tensor([peak], device=self.device), 0).max())

    def _take_masters(self) -> None:
        self.tick()
        zero.release_gathered(self.engine)
        for parameter in self.networks.named().values():
            self.mesh.take_master(parameter)
        if self._rounds_weights:
            self._round_weights()

    def _round_weights(self) -> None:
        """Compute with the very values that workers get. The master weights keep all their bits."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                dtype = self.published_dtype(name, parameter)
                parameter.data.copy_(parameter.data.to(dtype))
                if zero.is_sharded(parameter):
                    shard = zero.shard_to_change(parameter)
                    shard.copy_(shard.to(dtype))

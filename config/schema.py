"""Every config key, with its type, default and meaning. docs/config.md is made from this file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from omegaconf import MISSING


@dataclass(frozen=True)
class Model:
    path: str = MISSING
    """A folder in Hugging Face format, or a name on the hub. The weights must be safetensors."""


@dataclass(frozen=True)
class Source:
    path: str = MISSING
    """A file, a folder, a glob, or a data set on the hub."""
    name: str | None = None
    """For `rewards.N.sources`, and an evaluation set's curve. Default: from the path."""
    weight: float | None = None
    """Its share of the prompts, against the others' weights. With none, rows count alike."""
    subset: str | None = None
    """A configuration of a hub data set or of a folder's README.md, or a subfolder."""
    split: str | None = None
    """Of a hub data set or [a folder](data.md#splits-and-subsets). Default: `train`; for
    evaluation, the only other one."""
    args: dict[str, Any] = field(default_factory=dict)
    """[How to read the files](data.md#formats), or more arguments for `load_dataset`."""
    transform: str | None = None
    """In place of `data.transform`."""
    prompt_key: str | None = None
    """In place of `data.prompt_key`."""
    answer_key: str | None = None
    """In place of `data.answer_key`."""
    prompt_template: str | None = None
    """In place of `data.prompt_template`."""


@dataclass(frozen=True)
class Data:
    train: list[Source] = field(default_factory=list)
    """What to train on: a path, a data set with the keys below, or a list of either."""
    eval: list[Source] = field(default_factory=list)
    """Held-out prompts in the same form, answered greedily and scored by the same rewards."""
    eval_fraction: float = 0.0
    """The share of `data.train` to hold out for evaluation."""
    transform: str | None = None
    """A `file.py:function` that [changes, drops or splits](data.md#transform) each row."""
    prompt_key: str = "prompt"
    """The column with the prompt: a string, or a list of messages."""
    answer_key: str = "answer"
    """The column that rewards compare with. `a.b` looks inside a column. By default, verl's
    `reward_model.ground_truth` comes first, unless a transform sets `answer`."""
    prompt_template: str | None = None
    """Text in which `{column}` stands for a row's value. It becomes the prompt."""
    system_prompt: str | None = None
    """The system turn of each prompt that has none of its own, nor a column `system`."""
    chat_template: bool = True
    """Make a string prompt the user turn, where the model has a chat template."""
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    """Variables of the chat template, such as `{enable_thinking: false}`."""
    image_key: str | None = None
    """The column with a row's [images](images.md). Default: `image` or `images`, if the model
    can see."""
    image_args: dict[str, Any] = field(default_factory=dict)
    """Settings of the model's image processor, such as `{do_image_splitting: false}`."""
    max_prompt_tokens: int | None = None
    """The longest prompt, after templating. Default, and at most: the model's context less
    `rollout.max_new_tokens`."""
    overlong: Literal["refuse", "drop", "cut"] = "refuse"
    """What happens to a longer one. `cut` removes the start of its longest message."""

    @property
    def evaluates(self) -> bool:
        return bool(self.eval or self.eval_fraction)


@dataclass(frozen=True)
class Reward:
    fn: str = MISSING
    """A [built-in reward](rewards.md#built-in-rewards), `file.py:function` or `module:function`."""
    name: str | None = None
    """Of its curve. Default: the function's."""
    weight: float = 1.0
    """A sample's reward is the weighted sum of all rewards that apply."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the function."""
    sources: list[str] = field(default_factory=list)
    """Apply it only to these data sets, or to rows with this `data_source`. Default: to all."""
    timeout_seconds: float = 60.0
    """For one prompt's completions. A call that takes longer is killed, and has failed."""
    on_failure: float | None = None
    """The value where it fails, or where it and all others give `None`. Without one,
    [more than a rare few](rewards.md#when-a-reward-fails) such samples stop the run."""
    processes: int | None = None
    """Give it this many processes of its own in each worker. Default: 1 for `reward_model`, and 8
    for `judge` and `remote`. The others share one for each of the worker's CPUs, up to 8."""


@dataclass(frozen=True)
class Environment:
    fn: str | None = None
    """A `file.py:Class` with [`reset`, `step` and `reward`](agents.md#environments), or
    `gymnasium`."""
    tools: list[str] = field(default_factory=list)
    """Each a `file.py:function`, or `python`."""
    agent: str | None = None
    """In place of those two, a `file.py:function` that [calls a chat URL](agents.md#your-agent)."""
    command: list[str] = field(default_factory=list)
    """Or a program that does, with its arguments."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `environment.fn` or `environment.agent`."""
    python: dict[str, Any] = field(default_factory=dict)
    """For the `python` tool: `seconds`, `memory_mb` and `isolate`, as in the `code` reward."""
    scorer: str | None = None
    """A `file.py:function` that gives each turn [a reward of its own](agents.md#rewards)."""
    secrets: list[str] = field(default_factory=list)
    """The [secret variables](sites.md#environment-and-secrets) of your shell that episodes get, as
    names or globs. They get all that are not secret."""
    discount: float = 1.0
    """Per turn."""
    penalty: float = 0.1
    """Taken from a turn's reward for each wrong tool call, and for running into a limit."""
    on_failure: float | None = None
    """The reward where the environment fails. Without one, more than a rare few stop the run."""
    policy_names: list[str] = field(default_factory=list)
    """The `model` names under which an agent calls the policy. Default: any single one."""
    max_turns: int = 8
    """Replies of the model in one episode."""
    max_tokens: int | None = None
    """The longest conversation. Default: the model's context, up to 8,192, or to 32,768 where
    `rollout.max_new_tokens` is left to a model that thinks."""
    timeout_seconds: float = 600.0
    """For an episode, without the time that the model takes."""
    step_timeout_seconds: float = 60.0
    """For all that happens between two turns."""
    concurrency: int = 256
    """Episodes that one worker runs at a time, each in a process of its own."""
    rerender: bool = False
    """Prompt each turn with what the chat template makes of the history, which may drop earlier
    thoughts. By default the sampled tokens stay."""

    @property
    def is_on(self) -> bool:
        return bool(self.fn or self.tools or self.has_agent)

    @property
    def scores_itself(self) -> bool:
        return bool(self.fn or self.scorer or self.has_agent)

    @property
    def has_agent(self) -> bool:
        return bool(self.agent or self.command)


Aggregation = Literal["token", "sequence", "prompt", "constant"]


@dataclass(frozen=True)
class ExtraLoss:
    fn: str = MISSING
    """A `file.py:function` of [the same form](methods.md#your-own) as `algorithm.loss`."""
    name: str | None = None
    """Of its curve. Default: the function's."""
    weight: float = 1.0
    """What it is multiplied by."""
    aggregation: Aggregation = "token"
    """As `algorithm.aggregation`, over its own samples alone."""
    samples: Literal["all", "positive", "negative"] = "all"
    """Which samples it covers, by the sign of their mean advantage."""

    @property
    def label(self) -> str:
        return self.name or self.fn.rpartition(":")[2]


@dataclass(frozen=True)
class Algorithm:
    name: Literal[
        "grpo", "dapo", "dr_grpo", "rloo", "reinforce++", "gspo", "cispo", "sapo", "ppo",
        "distill", "sft", "dpo", "reward_model",
    ] = "grpo"  # fmt: skip
    """[The method](methods.md). Those with rollouts only set defaults for the keys below."""
    baseline: Literal["group", "leave_one_out", "batch", "critic", "none"] = "group"
    """What is subtracted from a reward."""
    scale: Literal["group", "batch", "none"] = "group"
    """Whose rewards' standard deviation it is then divided by."""
    advantage: str | None = None
    """A `file.py:function` in place of those two."""
    loss: str = "ppo"
    """`ppo`, `gspo`, `cispo`, `sapo`, or a `file.py:function`."""
    clip_low: float = 0.2
    """The ratio is clipped at 1 less this."""
    clip_high: float = 0.2
    """And at 1 plus this."""
    dual_clip: float | None = None
    """Caps the loss of a negative advantage at this many times its size, such as 3."""
    sapo_temperatures: list[float] = field(default_factory=lambda: [1.0, 1.05])
    """For positive advantages, and for the others."""
    aggregation: Aggregation = "token"
    """What counts alike in the mean. `constant` divides each sum by `rollout.max_new_tokens`."""
    correction: Literal["cap", "band", "sequence", "m2po", "none"] = "cap"
    """How the [importance weight](methods.md#off-policy-correction) is bounded."""
    max_importance_weight: float = 2.0
    """The cap on a token's ratio of the trainer's probability to the sampler's; the band's top."""
    min_importance_weight: float = 0.5
    """The band's bottom."""
    max_sequence_gap: float = 0.05
    """`sequence` masks a sample whose mean log-weight is further than this from 0."""
    max_second_moment: float = 0.04
    """`m2po` masks tokens until the mean squared log-weight is at most this."""
    score_centering: int = 0
    """Over how many of the sampler's likeliest tokens the score is centred."""
    kl: float = 0.0
    """The weight of a KL term towards the model that the run began with."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """Of that term."""
    entropy: float = 0.0
    """The weight of an entropy bonus."""
    extra_losses: list[ExtraLoss] = field(default_factory=list)
    """More terms, each with the keys below."""
    minibatches: int = 1
    """Updates that a step's prompts are divided among."""
    epochs: int = 1
    """Passes over a step's prompts."""
    replace_flat: bool = False
    """Put another prompt in the place of one whose completions all got the same reward."""
    overlong_buffer: float = 0.0
    """The last share of `rollout.max_new_tokens`, over which a penalty grows to 1."""
    mask_truncated: bool = False
    """Train on no completion that was cut off. Its reward still counts for its group."""
    beta: float = 0.1
    """How closely `dpo` keeps to the model that the run began with."""
    preference_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """Of `dpo`."""

    @property
    def is_offline(self) -> bool:
        return self.name in ("sft", "dpo", "reward_model")

    @property
    def has_critic(self) -> bool:
        return self.baseline == "critic"

    @property
    def updates(self) -> int:
        return self.minibatches * self.epochs

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0 or self.name == "dpo"


@dataclass(frozen=True)
class Critic:
    lr_scale: float = 10.0
    """Its learning rate, as a multiple of `trainer.lr`."""
    gamma: float = 1.0
    """The discount per token."""
    lam: float = 1.0
    """GAE's lambda."""
    length_alpha: float | None = None
    """In its place, `1 - 1 / (length_alpha x length)` for each sample, such as with 0.05."""
    clip: float = 0.5
    """How far a value may move within a step before its loss is clipped."""
    bootstrap: bool = False
    """Add the value of its last state to the reward of a completion that was cut off."""
    warmup_steps: int = 0
    """Steps at the start in which only the critic changes."""


@dataclass(frozen=True)
class Teacher:
    path: str = MISSING
    """A folder or a name on the hub, with the tokenizer of `model.path`."""
    weight: float = 1.0
    """Its share, against the other teachers' weights."""


@dataclass(frozen=True)
class Distill:
    teachers: list[Teacher] = field(default_factory=list)
    """Paths, or entries with the keys below. They may join any method with rollouts."""
    loss: Literal["reverse_kl", "jsd"] = "reverse_kl"
    """On the sampled token, or over each teacher's likeliest ones."""
    top_k: int = 20
    """How many `jsd` compares. The rest count as one."""
    beta: float = 0.5
    """The teacher's share in `jsd`'s mixture. 0 is the forward KL, and 1 the reverse."""
    weight: float = 1.0
    """Against the rewards."""
    nodes: int = 0
    """Nodes of the teachers' own. With 0, the trainer holds them."""

    @property
    def shares(self) -> list[float]:
        return [each.weight / sum(t.weight for t in self.teachers) for each in self.teachers]


@dataclass(frozen=True)
class Lora:
    rank: int | None = None
    """Train an adapter of this rank, and nothing else."""
    alpha: float | None = None
    """The adapter is scaled by this over the rank. Default: twice the rank."""
    targets: list[str] = field(default_factory=list)
    """Ends of modules' names, such as `[q_proj, v_proj]`. Default: all linear ones but the head."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank)


@dataclass(frozen=True)
class Trainer:
    nodes: int | None = None
    """Nodes that train. Default: 1, or `rollout.nodes` where both roles are on every node."""
    cpu_ranks: int = 1
    """Ranks on each node without GPUs. With GPUs there is one rank per GPU."""
    steps: int = 100
    """Batches. Each is one update, unless `algorithm.minibatches` or `epochs` says otherwise.
    Methods without rollouts have [a number of epochs](methods.md#length-and-rate) instead."""
    epochs: float | None = None
    """In place of `trainer.steps`: passes over the data, rounded up to a whole step."""
    prompts_per_step: int = 32
    """Prompts in one batch, each with `rollout.group_size` completions; without rollouts, rows."""
    micro_batch_tokens: int | None = None
    """Tokens in one forward pass of one rank. Default: [planned](memory.md)."""
    lr: float = 1e-6
    """AdamW's peak learning rate. LoRA and some methods have
    [other defaults](methods.md#length-and-rate)."""
    lr_scales: dict[str, float] = field(default_factory=dict)
    """Multiples of it by [pattern](methods.md#freezing), as in `{lora_B: 16}`. The first counts."""
    freeze: list[str] = field(default_factory=list)
    """Patterns of the parameters that do not train."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What follows the warm-up. `linear` and `cosine` fall towards 0 at `trainer.steps`."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""
    max_logprob_gap: float | None = 0.5
    """The run [stops](faults.md#a-broken-run) where sampler and trainer disagree by more."""
    max_flat_steps: int | None = 25
    """It also stops after this many steps in a row without a gradient, on an unsolved task."""
    router_balance: float = 0.0
    """The weight of a loss that [spreads tokens over experts](experts.md), such as 0.001."""
    zero_stage: int | None = None
    """What DeepSpeed shards over ranks: 1 the optimizer, 2 also gradients, 3 also weights.
    Default: [planned](memory.md)."""
    offload_optimizer: bool | None = None
    """Keep the optimizer's state in host memory. Default: [planned](memory.md)."""
    activation_checkpointing: bool | None = None
    """Compute activations again in the backward pass. Default: [planned](memory.md)."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """What trainer and workers compute in. `auto` is bfloat16, except on CPUs that lack
    AVX-512's instructions for it."""
    fp32_head: bool = False
    """Keep logits in float32, in trainer and workers alike. It narrows `logprob_gap`."""
    compile: bool | None = None
    """Run a packed model's layers through `torch.compile`. Default: on GPUs, below ZeRO-3, and
    without experts."""
    full_weights_every: int = 32
    """Versions between full copies of the weights. The others are deltas; with 1 there are none."""


@dataclass(frozen=True)
class Rollout:
    nodes: int | None = None
    """Nodes that generate. Default: 1 under `separate`, else `trainer.nodes`."""
    cpu_workers: int = 1
    """Workers on each node without GPUs."""
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    """`auto` is vLLM on GPUs and transformers on CPUs."""
    tensor_parallel: int | None = None
    """GPUs per vLLM worker. Default: [planned](memory.md)."""
    workers_per_gpu: int | None = None
    """For a small model, vLLM's scheduler is slower than the GPU. Default: 1, and a second joins
    if there is memory to spare and the GPU is seen to wait."""
    group_size: int = 8
    """Completions per prompt."""
    max_new_tokens: int = 256
    """The longest completion, or turn. One that is cut off is still scored and trained on.
    Default: [from the model](training.md#the-longest-completion)."""
    temperature: float = 1.0
    """Of sampling, and of the trainer's log-probs."""
    max_staleness: int = 1
    """How many steps old a trained token may be. With 0, the roles take turns."""
    sleep: bool | None = None
    """Under `shared`, vLLM frees its memory for each update. Default: [planned](memory.md)."""
    gpu_memory: float | None = None
    """vLLM's share of a GPU. Default: [planned](memory.md)."""


@dataclass(frozen=True)
class Eval:
    every_steps: int = 50
    """Steps between evaluations. There is always one before the first update and at the end."""
    pass_by: list[str] = field(default_factory=list)
    """The name of the reward that says right or wrong for pass@k, or several for a mixture.
    Default: [the likeliest](rewards.md#right-or-wrong)."""


@dataclass(frozen=True)
class Checkpoint:
    every_steps: int = 50
    """Steps between checkpoints. One is also saved at a stop and at the end."""
    every_minutes: float = 30.0
    """Also save after this long, for preemption that gives no warning."""
    keep: int = 2
    """How many of the newest checkpoints to keep."""
    keep_every_steps: int | None = None
    """Also save, and keep for good, the checkpoint of every step that is a multiple of this."""
    keep_best: bool = False
    """Also save at each evaluation, and keep the checkpoint with the best `eval_reward`."""
    hook: str | None = None
    """A `file.py:function`, called with each new checkpoint's folder, beside training."""


@dataclass(frozen=True)
class Container:
    image: str | None = None
    """A `.sqsh` or `.sif` file. With nodes online, pyxis and Apptainer take `docker://...`."""
    runtime: Literal["auto", "pyxis", "enroot", "apptainer"] = "auto"
    """`auto` is Apptainer for a `.sif`, else the first of the three that the login node has."""
    mounts: list[str] = field(default_factory=list)
    """More folders, each `PATH`, `PATH:INSIDE` or `PATH:INSIDE:ro`."""
    python: str = "python3"
    """The image's Python, which must have slurmrl's dependencies."""
    options: list[str] = field(default_factory=list)
    """More arguments for `srun`, `enroot start` or `apptainer exec`, such as `[--rocm]`."""


@dataclass(frozen=True)
class Cluster:
    backend: Literal["auto", "slurm", "local"] = "auto"
    """`auto` is Slurm where `sbatch` exists, or where the config asks for GPUs or a partition that
    this machine cannot stand in for. Otherwise it is this machine."""
    placement: Literal["separate", "colocate", "shared"] | None = None
    """Roles have their own nodes, their own GPUs on every node, or the same GPUs.
    Default: `separate` if `rollout.nodes` is given, else `shared`."""
    gpus_per_node: int | None = None
    """0 runs on CPUs. Default: locally all GPUs; on Slurm the fewest that fit the placement."""
    rollout_gpus: int | None = None
    """Under `colocate`, how many of a node's GPUs generate. Default: half."""
    gpu_type: str | None = None
    """Slurm's name for the kind of GPU, such as `h100`."""
    gpu_memory_gb: float | None = None
    """One GPU's memory in GiB, for the [memory plan](memory.md). Default: from
    `cluster.gpu_type`, or else from the GPU itself."""
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    """The directive that asks for GPUs. With `none`, they come with the node."""
    cpus_per_gpu: int | None = 8
    """CPUs to ask for. A node without GPUs asks as for one. `null` leaves it to the site."""
    memory_gb_per_gpu: int | None = 48
    """Host memory to ask for, in the same way."""
    partition: str | None = None
    """Slurm's partition."""
    account: str | None = None
    """Slurm's account."""
    qos: str | None = None
    """Slurm's quality of service."""
    reservation: str | None = None
    """Slurm's reservation."""
    constraint: str | None = None
    """Features that the nodes must have, such as `ib&h100`."""
    exclusive: bool = False
    """Share no node with another job."""
    mail_user: str | None = None
    """Where Slurm sends mail."""
    mail_type: str | None = None
    """When it does. Default: `END,FAIL`, if `cluster.mail_user` is set."""
    time: str | None = None
    """One job's time limit, in any Slurm format or as `90m` or `4h`. The run may take many."""
    sbatch: dict[str, str | None] = field(default_factory=dict)
    """More directives, or others in place of ours: `{nice: 100, mem: 0}`.
    `true` gives a flag without a value, and `null` leaves a directive out."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables for every process, besides those of your shell. Keep secrets in the shell."""
    setup: list[str] = field(default_factory=list)
    """Lines of bash that run before `srun`, outside any container, such as `module load cuda`."""
    template: str | None = None
    """A Jinja template of the batch script that [extends ours](sites.md#your-own-template)."""
    container: Container = field(default_factory=Container)
    max_restarts: int = 5
    """How often in a row the trainer, or a worker, restarts without progress."""
    hang_timeout_seconds: float = 1800.0
    """A process that makes no progress for this long is restarted. Loading gets 600 s at least."""
    node_timeout_seconds: float = 120.0
    """A node that is silent for this long counts as lost. Keep it above the filesystem's lag."""
    extra_idle_minutes: float = 30.0
    """A node added by `scale` ends when the trainer has been away for this long."""

    @property
    def start_timeout_seconds(self) -> float:
        return max(self.hang_timeout_seconds, 600.0)

    @property
    def patience_seconds(self) -> float:
        """For rollouts: longer than a hung worker takes to be noticed, restarted and to deliver."""
        return 4 * self.start_timeout_seconds


@dataclass(frozen=True)
class Tracking:
    uri: str | None = None
    """An MLflow server that the nodes can reach. Without one, use `dispatch_job dashboard`."""
    send_samples: bool | None = None
    """Whether that server gets prompts, completions, images and the config's texts. Default: yes,
    unless it comes from a site's profile or the data is [private](sites.md#private-files)."""
    experiment: str | None = None
    """MLflow's experiment. Default: `name`."""
    samples: str = "8"
    """How many training samples to keep per step, or `all`."""
    profile_steps: list[int] = field(default_factory=list)
    """Steps of which the first rank and worker write a profiler's trace, such as `[3, 50]`."""


@dataclass(frozen=True)
class Config:
    name: str | None = None
    """Names the job and the MLflow run. Default: the config file's name."""
    run_dir: str | None = None
    """Where the run lives, on a filesystem that all nodes share. Default: `runs/<name>-<time>`."""
    seed: int = 0
    """Fixes the order of prompts and the sampling."""
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    rewards: list[Reward] = field(default_factory=list)
    environment: Environment = field(default_factory=Environment)
    algorithm: Algorithm = field(default_factory=Algorithm)
    critic: Critic = field(default_factory=Critic)
    distill: Distill = field(default_factory=Distill)
    lora: Lora = field(default_factory=Lora)
    trainer: Trainer = field(default_factory=Trainer)
    rollout: Rollout = field(default_factory=Rollout)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    cluster: Cluster = field(default_factory=Cluster)
    tracking: Tracking = field(default_factory=Tracking)
    derived: dict[str, Any] = field(default_factory=dict)
    """Written into a run's config: the values that came from the method, the model or the machine.
    The run keeps them. A new run from that file works them out again, unless you edited them."""

    @property
    def has_rewards(self) -> bool:
        return bool(self.rewards) or self.environment.is_on

    @property
    def depends_on_rewards(self) -> bool:
        """Then one must apply to each sample. Distillation and environments may do without."""
        return bool(self.rewards) and not self.environment.scores_itself

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """A copy with other values under some dotted keys, as in `{"rewards.0.weight": 2.0}`.

        A key may name a whole section. The values are not validated.
        """
        config = self
        for key, value in values.items():
            config = _replaced(config, key.split("."), value)
        return config

    def with_derived(self, values: Mapping[str, Any]) -> "Config":
        """Like `with_values`, for keys that the user left unset. `derived` records them."""
        return replace(self.with_values(values), derived={**self.derived, **values})


def _replaced(node: Any, path: list[str], value: Any) -> Any:
    """A copy of a section, list or dict in which `path` leads to `value`."""
    if not path:
        return value
    name, *rest = path
    if isinstance(node, list):
        index = int(name)
        return [*node[:index], _replaced(node[index], rest, value), *node[index + 1 :]]
    if isinstance(node, dict):
        return node | {name: _replaced(node.get(name), rest, value)}
    return replace(node, **{name: _replaced(getattr(node, name), rest, value)})


POLICY_LOSSES = ("ppo", "gspo", "cispo", "sapo")
BUILTIN_REWARDS = (
    "math", "exact", "regex", "multiple_choice", "format", "length", "code", "reward_model",
    "judge", "remote",
)  # fmt: skip

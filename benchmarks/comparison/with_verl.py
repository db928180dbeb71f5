"""A synthetic job, trained by verl 0.9.1.

Its settings are keys of verl's `ppo_trainer` config, and `first_step_tokens` for a short warm-up.
"""

import json
import os
import site
import sys
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

from peer import PeerJob, wait_for_turn

VERL = Path(find_spec("verl").origin).parent
if "WG_BACKEND" in os.environ:  # verl's training worker, which imports this as an `external_lib`
    sys.modules["trl"] = None  # or verl would import a class that TRL no longer has
    # Liger's head, which is verl's fastest, needs CUTLASS, and only a .pth file leads to that.
    site.addsitedir(str(VERL.parent))
    for kernel in ("RMS_NORM", "ROPE", "SWIGLU"):  # the same as TRL's, and quicker to compile
        os.environ.setdefault(f"LIGER_KERNEL_IMPL_{kernel}", "nvidia-triton")

# Our name for each of verl's metrics.
METRICS = {
    "reward": "critic/rewards/mean",
    "completion_length": "response_length/mean",
    "wait_seconds": "timing_s/gen",
    "update_seconds": "timing_s/update_actor",
    "publish_seconds": "timing_s/update_weights",
}


def compute_score(solution_str: str, **unused: object) -> float:
    """Noise, like the synthetic task's own reward."""
    return crc32(solution_str.encode()) / 2**32


def write_data(job: PeerJob) -> str:
    path = Path(job.folder, "train.jsonl")
    with path.open("w") as file:
        for row in job.rows():
            prompt = [{"role": "user", "content": row[job.prompt_key]}]
            row = {"prompt": prompt, "data_source": "noise", "reward_model": {"ground_truth": ""}}
            print(json.dumps(row), file=file)
    return str(path)


def fastest_settings(job: PeerJob) -> dict:
    """GRPO with one forward and one backward pass, in which nothing is recomputed or offloaded."""
    data, prompt_tokens = write_data(job), max(len(row[job.prompt_key]) for row in job.rows())
    model = {
        "path": job.model,
        "custom_chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
        "external_lib": ["varlen_attention", "with_verl"],
        "override_config": {"attn_implementation": "varlen"},
        "enable_gradient_checkpointing": False,
        "use_liger": True,
        "use_fused_kernels": True,
        "fused_kernel_options": {"impl_backend": "liger"},
    }
    actor = {
        "strategy": "fsdp2",
        "fsdp_config": {"strategy": "fsdp2", "reshard_after_forward": False},
        "optim": {"lr": job.lr, "override_optimizer_config": {"fused": True}},
        "ppo_mini_batch_size": job.prompts_per_step,
        "use_dynamic_bsz": True,
    }
    rollout = {
        "name": "vllm",
        "n": job.group_size,
        "tensor_model_parallel_size": 1,
        "free_cache_engine": False,
        "max_model_len": prompt_tokens + job.max_new_tokens,
        "max_num_seqs": job.prompts_per_step * job.group_size * (job.max_staleness + 1),
        # On one GPU this spares a process, and a message to it for every token.
        "engine_kwargs": {"vllm": {"distributed_executor_backend": "uni"}},
    }
    return {
        "actor_rollout_ref": {"model": model, "actor": actor, "rollout": rollout},
        "algorithm": {"adv_estimator": "grpo", "rollout_correction": {"bypass_mode": True}},
        "data": {
            "train_files": data,
            "val_files": data,
            "train_batch_size": job.prompts_per_step,
            "max_prompt_length": prompt_tokens,
            "max_response_length": job.max_new_tokens,
            "dataloader_num_workers": 0,
            "seed": job.seed,
        },
        "reward": {"num_workers": 2, "custom_reward_function": {"path": __file__}},
        "transfer_queue": {
            "enable": True,
            "backend": {"SimpleStorage": {"num_data_storage_units": 2}},
        },
        "trainer": {
            "n_gpus_per_node": 1,
            "logger": ["console"],
            "val_before_train": False,
            "resume_mode": "disable",
            "default_local_dir": job.folder,
            "v1": {
                "colocate_async": {"num_warmup_batches": job.max_staleness},
                # verl counts the versions that a sample spans, one more than its staleness.
                "sampler": {
                    "max_off_policy_threshold": job.max_staleness + 1,
                    "max_off_policy_strategy": "wait",
                },
            },
        },
    }


def compose_config(job: PeerJob):
    """It does not import verl, so that Ray's workers can begin their imports first."""
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    with initialize_config_dir(str(VERL / "trainer/config"), version_base=None):
        config = compose("ppo_trainer")
    OmegaConf.set_struct(config, False)
    config.merge_with(fastest_settings(job))
    for key, value in job.settings.items():
        OmegaConf.update(config, key, value)
    OmegaConf.resolve(config)
    return config


def start_ray(job: PeerJob, config) -> None:
    """Ray's processes inherit this one's environment, some of which Ray reads on import."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this keeps its servers on loopback
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        DIST_INIT_METHOD=f"file://{job.folder}/store",  # torch's TCP store would listen everywhere
        TRANSFER_QUEUE_ENABLE="1",
        # verl starts its actors one after another, and each would first import for many seconds.
        RAY_preload_python_modules="verl.trainer.ppo.v1",
        RAY_kill_idle_workers_interval_ms="0",
        RAY_worker_niceness="0",  # it would be 15
        RAY_worker_register_timeout_seconds="600",
    )
    import ray
    from ray._private.node import Node

    # Even with the dashboard and usage statistics off, the dashboard's process would ask the
    # clouds' metadata addresses where it runs. verl does not need that process.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda self, **unused: None
    actors = config.actor_rollout_ref.rollout.agent.num_workers + config.reward.num_workers
    actors += config.transfer_queue.backend.SimpleStorage.num_data_storage_units
    # Ray starts a worker for each CPU. The rest are for the queue, the router and small tasks.
    size = {"num_cpus": actors + 4, "num_gpus": 1, "object_store_memory": 2**30}
    ray.init("local", include_dashboard=False, **size)


def limit_answers(server, tokens: int) -> None:
    import ray

    ray.get(server.__ray_call__.remote(lambda it: setattr(it.config, "response_length", tokens)))


class VerlStepLog:
    """One of verl's tracking back ends."""

    def __init__(self, job: PeerJob) -> None:
        self._job = job

    def log(self, data: dict, step: int) -> None:
        self._job.record(step, **{ours: float(data[theirs]) for ours, theirs in METRICS.items()})


def main(job: PeerJob) -> None:
    """What `verl.trainer.main_ppo` does, with a wait for the GPU and a log of our own."""
    first_step_tokens = job.settings.pop("first_step_tokens", None)
    config = compose_config(job)
    start_ray(job, config)
    import transfer_queue
    import verl.workers.rollout.vllm_rollout.vllm_async_server  # noqa: F401  (before our turn)
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
    from verl.utils.config import validate_config

    validate_config(config, use_reference_policy=False, use_critic=False)
    transfer_queue.init(config.transfer_queue)

    class LoggedTrainer(get_trainer_cls(config.trainer.v1.trainer_mode)):
        def on_train_begin(self) -> None:
            self.logger.logger["benchmark"] = VerlStepLog(job)
            super().on_train_begin()

        def on_step_begin(self) -> None:
            if first_step_tokens and self.global_steps <= 2:
                limit = first_step_tokens if self.global_steps == 1 else job.max_new_tokens
                limit_answers(self.llm_server_manager.get_replicas()[0].servers[0], limit)
            super().on_step_begin()

    trainer = LoggedTrainer(config)
    trainer.replay_buffer.poll_interval = 0.05  # its 2 s would add a second to the mean step
    wait_for_turn()
    trainer.init()
    agents = AgentLoopManagerTQ.create(
        config=config,
        llm_client=trainer.get_llm_client(),
        teacher_client=None,
        reward_loop_worker_handles=trainer.get_reward_handles(),
    )
    trainer.fit(agents)


if __name__ == "__main__":
    main(PeerJob.from_command_line())

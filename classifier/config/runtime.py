"""The `runtime` section: where an experiment runs, never what it is."""

from typing import Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option

Strategy = Literal["auto", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"]


class Runtime(Section):
    """Says where a run computes, which changes nothing of what it is."""

    distribution_strategy: Strategy = option("auto", "`auto` uses the devices that are there.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto",
        "Of the train step. `auto` is bfloat16 on hardware with instructions for it. `float32` "
        "also keeps the features of `fit_head` unrounded.",
    )
    loss_scale: Literal["dynamic"] | v.Positive | None = option(
        None, "What float16 multiplies the loss by: a number, or `dynamic`, the default."
    )
    enable_xla: bool = option(False, "Let TensorFlow compile parts of the step with XLA on GPUs.")
    deterministic: bool = option(
        True, "Use only repeatable kernels. Without them, a GPU does not resume bit for bit."
    )
    run_eagerly: bool = option(False, "Run the train step in Python, for a debugger.")
    num_cpu_devices: v.Count = option(
        1, "Split the CPU into this many replicas, to rehearse a distributed run."
    )
    num_gpus: v.Index | None = option(None, "GPUs to use on each worker. Default: all.")
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = option(
        None,
        "How GPUs sum gradients: `nccl` or `hierarchical_copy` on one machine, `nccl` or `ring` "
        "between workers. Default: TensorFlow's choice.",
    )
    num_packs: v.Index = option(1, "`mirrored`: into how many tensors GPUs pack the gradients.")
    gpu_thread_mode: Literal["global", "gpu_private", "gpu_shared"] | None = option(
        None, "Which threads launch the GPUs' kernels."
    )
    per_gpu_thread_count: v.Index = option(0, "How many, under `gpu_thread_mode`. 0 means 2.")
    batchnorm_spatial_persistent: bool = option(False, "cuDNN's faster batch norm, for float16.")
    worker_hosts: v.Addresses | None = option(
        None, "Each worker's `host:port`, the chief first. Default: from `TF_CONFIG` or Slurm."
    )
    task_index: v.Index | None = option(None, "This worker's place in `worker_hosts`, from 0.")
    worker_wait_seconds: v.Positive = option(300.0, "How long to wait for the others to start.")
    tpu: str | None = option(
        None, "`local` on a TPU VM, or a TPU's name or `grpc://` address. Default: `TPU_NAME`."
    )

    def check(self) -> None:
        strategy = self.distribution_strategy
        users = {
            "num_cpu_devices": ("mirrored", "multi_worker_mirrored"),
            "all_reduce_alg": ("mirrored", "multi_worker_mirrored"),
            "worker_hosts": ("multi_worker_mirrored",),
            "tpu": ("tpu",),
        }
        for key, strategies in users.items():
            if self.states(key) and strategy not in ("auto", *strategies):
                raise ConfigError(
                    key,
                    f"contradicts distribution_strategy: {strategy}. Remove it, or use "
                    f"{strategies[0]}.",
                    "distribution_strategy",
                )
        if (self.num_gpus or 0) > 1 and strategy in ("off", "one_device"):
            raise ConfigError("num_gpus", f"{strategy} uses one device. Use mirrored for more.")
        if self.num_gpus and self.num_cpu_devices > 1:
            raise ConfigError("num_cpu_devices", "contradicts num_gpus. Remove one.")
        if self.tpu or strategy == "tpu":
            self._check_tpu()
        self._check_workers()

    def _check_tpu(self) -> None:
        for key in ("num_gpus", "num_cpu_devices", "worker_hosts", "all_reduce_alg", "run_eagerly"):
            if getattr(self, key) and self.states(key):
                raise ConfigError(key, "does not apply on a TPU. Remove it.")
        if self.precision == "float16":
            raise ConfigError("precision", "a TPU has no float16. Use bfloat16.")

    def _check_workers(self) -> None:
        if self.task_index is not None and not self.worker_hosts:
            raise ConfigError("task_index", "needs runtime.worker_hosts. Set it, or remove this.")
        hosts = self.worker_hosts or ()
        if len(set(hosts)) < len(hosts):
            raise ConfigError("worker_hosts", "lists an address twice. Give each its own port.")
        if len(hosts) > 1 and self.task_index not in range(len(hosts)):
            raise ConfigError(
                "task_index",
                f"should be this worker's place in worker_hosts: 0 to {len(hosts) - 1}.",
            )

"""Declares the `runtime` section, which chooses the hardware and never changes the experiment."""

from typing import Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option

Strategy = Literal["auto", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"]


class Runtime(Section):
    """Chooses the devices and the numeric precision. These keys do not define the experiment."""

    distribution_strategy: Strategy = option(
        "auto",
        "The TensorFlow distribution strategy. `auto` chooses one for the available devices.",
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = option(
        "auto",
        "The compute precision of the training step. `auto` is bfloat16 on hardware that has "
        "bfloat16 instructions. `float32` also keeps the features for `fit_head` in full "
        "precision.",
    )
    loss_scale: Literal["dynamic"] | v.Positive | None = option(
        None,
        "The loss scale for float16 training: a fixed number, or `dynamic`, which is the default.",
    )
    enable_xla: bool = option(False, "Let TensorFlow compile parts of the step with XLA on GPUs.")
    deterministic: bool = option(
        True,
        "Use only deterministic kernels. If false, a resumed GPU run is not bit-for-bit "
        "identical to an uninterrupted run.",
    )
    run_eagerly: bool = option(
        False, "Run the training step eagerly, so that a Python debugger can step through it."
    )
    num_cpu_devices: v.Count = option(
        1, "Split the CPU into this many replicas, to test a distributed run without accelerators."
    )
    num_gpus: v.Index | None = option(
        None, "The number of GPUs to use on each worker. Default: all of them."
    )
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = option(
        None,
        "The all-reduce algorithm that sums the gradients across GPUs: `nccl` or "
        "`hierarchical_copy` on one machine, and `nccl` or `ring` between workers. Default: "
        "TensorFlow's choice.",
    )
    num_packs: v.Index = option(
        1,
        "For `mirrored`: the number of tensors that the gradients are packed into for the "
        "all-reduce.",
    )
    gpu_thread_mode: Literal["global", "gpu_private", "gpu_shared"] | None = option(
        None, "The thread pool that launches GPU kernels (TensorFlow's `TF_GPU_THREAD_MODE`)."
    )
    per_gpu_thread_count: v.Index = option(
        0,
        "The number of threads for each GPU when `gpu_thread_mode` is set. 0 means the default "
        "of 2.",
    )
    batchnorm_spatial_persistent: bool = option(
        False, "Use cuDNN's faster, spatially persistent batch norm in float16 training."
    )
    worker_hosts: v.Addresses | None = option(
        None,
        "The `host:port` of each worker, starting with the chief. Default: read from `TF_CONFIG` "
        "or from Slurm.",
    )
    task_index: v.Index | None = option(
        None, "This worker's index in `worker_hosts`, counted from 0."
    )
    worker_wait_seconds: v.Positive = option(
        300.0, "How many seconds to wait for the other workers to start."
    )
    tpu: str | None = option(
        None,
        "The TPU to use: `local` on a TPU VM, or a TPU's name or `grpc://` address. Default: the "
        "environment variable `TPU_NAME`.",
    )

    def check(self) -> None:
        strategy = self.distribution_strategy
        strategies_by_key = {
            "num_cpu_devices": ("mirrored", "multi_worker_mirrored"),
            "all_reduce_alg": ("mirrored", "multi_worker_mirrored"),
            "worker_hosts": ("multi_worker_mirrored",),
            "tpu": ("tpu",),
        }
        for key, strategies in strategies_by_key.items():
            if self.states(key) and strategy not in ("auto", *strategies):
                raise ConfigError(
                    key,
                    f"contradicts distribution_strategy: {strategy}. Remove it, or set "
                    f"distribution_strategy: {strategies[0]}.",
                    "distribution_strategy",
                )
        if (self.num_gpus or 0) > 1 and strategy in ("off", "one_device"):
            raise ConfigError(
                "num_gpus",
                f"is {self.num_gpus}, but distribution_strategy: {strategy} uses one device. Use "
                "mirrored for several GPUs.",
            )
        if self.num_gpus and self.num_cpu_devices > 1:
            raise ConfigError(
                "num_cpu_devices", "contradicts num_gpus. Remove one of the two keys."
            )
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
            raise ConfigError(
                "task_index", "needs runtime.worker_hosts. Set that key, or remove this one."
            )
        hosts = self.worker_hosts or ()
        if len(set(hosts)) < len(hosts):
            raise ConfigError(
                "worker_hosts", "lists an address twice. Give each worker its own port."
            )
        if len(hosts) > 1 and self.task_index not in range(len(hosts)):
            raise ConfigError(
                "task_index",
                f"should be this worker's index in worker_hosts, from 0 to {len(hosts) - 1}.",
            )

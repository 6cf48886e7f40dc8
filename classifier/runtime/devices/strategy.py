"""Creates a `tf.distribute` strategy from the config's `runtime` section."""

import logging
import os

import tensorflow as tf

from classifier.config.runtime import Runtime
from classifier.errors import RunError, UserError
from classifier.runtime import hardware, private, signals
from classifier.runtime.devices import cards, tpu
from classifier.runtime.devices.cluster import Cluster, find_cluster
from classifier.runtime.devices.rendezvous import rendezvous
from classifier.runtime.startup import native_stderr_hidden

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 20  # A worker that is silent for this long is considered dead.


def make_strategy(runtime: Runtime) -> tf.distribute.Strategy:
    """Configures the devices, starts TensorFlow, and returns the strategy to run under."""
    name = runtime.distribution_strategy
    if tpu_name := tpu.wanted_tpu(runtime):
        return tpu.connect(tpu_name)
    cluster = (
        find_cluster(runtime, os.environ) if name in ("auto", "multi_worker_mirrored") else None
    )
    if name == "multi_worker_mirrored" and cluster is None:
        raise UserError(
            "runtime.distribution_strategy: multi_worker_mirrored needs a list of workers. Set "
            "TF_CONFIG, or runtime.worker_hosts and runtime.task_index, or start them with srun."
        )
    devices = _configure_devices(runtime, cluster)
    if cluster and len(cluster.addresses) > 1:
        strategy = _multi_worker(runtime, cluster, devices)
    else:
        strategy = _on_this_machine(runtime, devices)
    gpus = zip(hardware.local_gpus(), hardware.gpu_details(), strict=True)
    cards.require_usable({device: details for device, details in gpus if device in devices})
    return strategy


def _on_this_machine(runtime: Runtime, devices: list[str]) -> tf.distribute.Strategy:
    name = runtime.distribution_strategy
    with native_stderr_hidden():
        tf.config.list_logical_devices()  # This starts TensorFlow, which prints to stderr.
    if name == "off" or (name == "auto" and len(devices) == 1 and runtime.num_gpus is None):
        return tf.distribute.get_strategy()
    if name == "one_device" or (name == "auto" and len(devices) == 1):
        return tf.distribute.OneDeviceStrategy(devices[0])
    return tf.distribute.MirroredStrategy(devices, _cross_device_ops(runtime, devices))


def one_device() -> tf.distribute.Strategy:
    """Starts TensorFlow quietly and returns the default strategy, for all but training."""
    return make_strategy(Runtime(distribution_strategy="off"))


def strategy_name(strategy: tf.distribute.Strategy) -> str:
    """Returns the value of `runtime.distribution_strategy` that corresponds to the strategy."""
    names = {
        tf.distribute.TPUStrategy: "tpu",
        tf.distribute.MultiWorkerMirroredStrategy: "multi_worker_mirrored",
        tf.distribute.MirroredStrategy: "mirrored",
        tf.distribute.OneDeviceStrategy: "one_device",
    }
    return next((name for kind, name in names.items() if isinstance(strategy, kind)), "off")


def _configure_devices(runtime: Runtime, cluster: Cluster | None) -> list[str]:
    """Configures TensorFlow's devices and threads, and returns the training devices' names.

    If TensorFlow has already started, the requested devices must already exist.
    """
    with native_stderr_hidden():
        gpus = tf.config.get_visible_devices("GPU")
    if runtime.num_gpus != 0 and runtime.num_cpu_devices == 1 and not private.devices_are_fixed():
        if not gpus and hardware.driver_offers_gpu(os.environ):
            log.warning(
                "this machine has an NVIDIA GPU, but TensorFlow could not load the CUDA libraries "
                "for it, and uses the CPU. Run ./run.sh install-gpu, or install the `gpu` extra; "
                "TF_CPP_MIN_LOG_LEVEL=0 shows what failed."
            )
        if cluster:
            gpus = [gpus[index] for index in cluster.own_gpus(len(gpus), os.environ)]
    if runtime.num_cpu_devices > 1:
        gpu_count = 0
    else:
        gpu_count = len(gpus) if runtime.num_gpus is None else runtime.num_gpus
    if gpu_count > len(gpus):
        raise UserError(
            f"runtime.num_gpus: is {gpu_count}, but TensorFlow sees {len(gpus)} GPUs. Lower or "
            "remove it. If there are more GPUs, install the `gpu` extra and check "
            "CUDA_VISIBLE_DEVICES."
        )
    if runtime.all_reduce_alg in ("nccl", "hierarchical_copy") and not gpu_count:
        raise UserError(f"runtime.all_reduce_alg: {runtime.all_reduce_alg} needs GPUs. Remove it.")
    if gpu_count:
        _tune_gpus(runtime)
    if not private.devices_are_fixed():
        if not tf.config.threading.get_intra_op_parallelism_threads():
            threads = int(os.environ.get("TF_NUM_INTRAOP_THREADS", 0)) or hardware.usable_cpus()
            tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.set_visible_devices(gpus[:gpu_count], "GPU")
        for gpu in gpus[:gpu_count]:
            if tf.config.get_logical_device_configuration(gpu) is None:
                tf.config.experimental.set_memory_growth(gpu, True)
        if runtime.num_cpu_devices > 1:
            replicas = [tf.config.LogicalDeviceConfiguration()] * runtime.num_cpu_devices
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0], replicas
            )
    elif runtime.num_cpu_devices > len(tf.config.list_logical_devices("CPU")):
        raise UserError(
            "runtime.num_cpu_devices: TensorFlow has already started with fewer CPU devices. Use a "
            "new process, or start the run that needs the most devices first."
        )
    kind, count = ("GPU", gpu_count) if gpu_count else ("CPU", runtime.num_cpu_devices)
    return [f"/device:{kind}:{index}" for index in range(count)]


def _tune_gpus(runtime: Runtime) -> None:
    """Sets the environment variables that TensorFlow reads when it initialises a GPU."""
    if runtime.gpu_thread_mode:
        os.environ["TF_GPU_THREAD_MODE"] = runtime.gpu_thread_mode
        os.environ["TF_GPU_THREAD_COUNT"] = str(runtime.per_gpu_thread_count or 2)
    if runtime.batchnorm_spatial_persistent:
        os.environ["TF_USE_CUDNN_BATCHNORM_SPATIAL_PERSISTENT"] = "1"


def _cross_device_ops(runtime: Runtime, devices: list[str]) -> tf.distribute.CrossDeviceOps | None:
    """Returns the all-reduce between one machine's devices, or None for TensorFlow's default."""
    if runtime.all_reduce_alg == "ring":
        raise UserError("runtime.all_reduce_alg: ring only works between workers. Use nccl.")
    if "CPU" in devices[0]:
        return tf.distribute.ReductionToOneDevice()  # The default crashes in a second strategy.
    if runtime.all_reduce_alg == "hierarchical_copy":
        return tf.distribute.HierarchicalCopyAllReduce(runtime.num_packs)
    is_configured = runtime.all_reduce_alg or runtime.states("num_packs")
    return tf.distribute.NcclAllReduce(runtime.num_packs) if is_configured else None


def resolver_for(
    cluster: Cluster, devices: list[str]
) -> tf.distribute.cluster_resolver.ClusterResolver:
    """Returns a cluster resolver that includes the number of GPUs.

    The strategy takes that number from the resolver, and would otherwise use the CPU.
    """
    return tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster.jobs),
        task_type=cluster.job,
        task_id=cluster.index,
        num_accelerators={"GPU": sum("GPU" in device for device in devices)},
    )


def _multi_worker(runtime: Runtime, cluster: Cluster, devices: list[str]) -> tf.distribute.Strategy:
    if runtime.all_reduce_alg == "hierarchical_copy":
        raise UserError(
            "runtime.all_reduce_alg: hierarchical_copy does not work between workers. Use nccl "
            "or ring."
        )
    if runtime.num_cpu_devices > 1:
        raise UserError(
            "runtime.num_cpu_devices: a worker can have only one CPU replica. Remove the key."
        )
    if private.devices_are_fixed():
        raise UserError(
            "runtime.distribution_strategy: workers must connect before TensorFlow runs anything. "
            "Call train_and_eval first, or make the strategy first and pass it in."
        )
    private.configure_coordination(
        {job: len(addresses) for job, addresses in cluster.jobs.items()},
        startup_seconds=max(runtime.worker_wait_seconds, HEARTBEAT_SECONDS),
        heartbeat_seconds=HEARTBEAT_SECONDS,
    )
    resolver = resolver_for(cluster, devices)
    implementation = tf.distribute.experimental.CommunicationImplementation[
        (runtime.all_reduce_alg or "auto").upper()
    ]
    options = tf.distribute.experimental.CommunicationOptions(implementation=implementation)
    try:
        with rendezvous(cluster, runtime.worker_wait_seconds), native_stderr_hidden():
            return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    except tf.errors.OpError as error:
        raise RunError(
            f"the workers could not connect: {error.message[:200]} Start all workers again."
        ) from error
    finally:
        signals.reclaim_sigterm()

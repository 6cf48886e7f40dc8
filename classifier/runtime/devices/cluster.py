"""Finds a job's workers, and this process's place among them. It never imports TensorFlow."""

import dataclasses
import json
import re
from collections.abc import Mapping

from classifier.config.runtime import Runtime
from classifier.config.values import is_address
from classifier.errors import UserError


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Lists a job's workers, and says which of them this process is."""

    jobs: dict[str, list[str]]  # the addresses of `chief`, if there is one, then of `worker`
    job: str
    index: int
    gpu_share: tuple[int, int] = (0, 1)  # (index, count) among workers that see the same GPUs

    @property
    def addresses(self) -> list[str]:
        return [address for addresses in self.jobs.values() for address in addresses]

    @property
    def address(self) -> str:
        return self.jobs[self.job][self.index]

    def own_gpus(self, visible: int, environment: Mapping[str, str]) -> range:
        """Returns the indices of the GPUs that this worker may use, out of the `visible` GPUs."""
        index, workers = self.gpu_share
        # If Slurm binds GPUs to tasks, each task already sees only its own GPUs.
        is_bound = any(name in environment for name in ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"))
        is_bound |= any(
            "gpu" in environment.get(name, "")
            for name in ("SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
        )
        if is_bound or not visible or visible < int(environment.get("SLURM_GPUS_ON_NODE", 0)):
            return range(visible)
        if visible % workers:
            raise UserError(
                f"runtime: {workers} Slurm tasks cannot share this node's {visible} GPUs evenly. "
                "Start one task on each node, or use --gpus-per-task."
            )
        return range(index * visible // workers, (index + 1) * visible // workers)


def find_cluster(runtime: Runtime, environment: Mapping[str, str]) -> Cluster | None:
    """Returns the cluster described by the config, `TF_CONFIG` or Slurm, or None without one."""
    if runtime.worker_hosts:
        return Cluster({"worker": list(runtime.worker_hosts)}, "worker", runtime.task_index or 0)
    if environment.get("TF_CONFIG", "").strip() not in ("", "{}"):
        return _from_tf_config(environment["TF_CONFIG"])
    # Only `srun` sets the step's variables: a batch script alone is one process.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return _from_slurm(environment)
    return None


def _from_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
        other_jobs, task = dict(config["cluster"]), config["task"]
        jobs = {job: list(other_jobs.pop(job)) for job in ("chief", "worker") if job in other_jobs}
        if other_jobs:
            raise UserError(
                f"TF_CONFIG: only chief and worker tasks are supported. Remove {min(other_jobs)}."
            )
        cluster = Cluster(jobs, task["type"], int(task["index"]))
        if cluster.index >= 0 and cluster.address and all(map(is_address, cluster.addresses)):
            return cluster
    except UserError:
        raise
    except (ValueError, LookupError, TypeError):
        pass
    raise UserError(
        'TF_CONFIG: should look like {"cluster": {"worker": ["a:2222", "b:2222"]}, '
        '"task": {"type": "worker", "index": 0}}, with an index that is in the list.'
    )


def _from_slurm(environment: Mapping[str, str]) -> Cluster:
    try:
        hosts = expand_hosts(environment["SLURM_STEP_NODELIST"])
        tasks_per_node = _expand_task_counts(environment["SLURM_STEP_TASKS_PER_NODE"])
        # The ports depend on the job's id, so that two jobs on one node don't collide.
        first_port = 20_000 + int(environment.get("SLURM_JOB_ID", 0)) % 600 * 16
        nodes = list(zip(hosts, tasks_per_node, strict=True))
        index = int(environment["SLURM_PROCID"])
        if "SLURM_NODEID" in environment:  # This is also correct under `--distribution=cyclic`.
            earlier_nodes = tasks_per_node[: int(environment["SLURM_NODEID"])]
            index = sum(earlier_nodes) + int(environment["SLURM_LOCALID"])
    except (KeyError, ValueError) as error:
        raise UserError(
            f"Slurm's variables don't describe the workers ({error}). Start them with srun, or set "
            "runtime.worker_hosts and runtime.task_index."
        ) from None
    workers = [f"{host}:{first_port + task}" for host, count in nodes for task in range(count)]
    gpu_shares = [(task, count) for count in tasks_per_node for task in range(count)]
    return Cluster({"worker": workers}, "worker", index, gpu_shares[index])


def _expand_task_counts(text: str) -> list[int]:
    """Expands Slurm's task counts to one for each node: `2(x3),1` becomes [2, 2, 2, 1]."""
    counts = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(count)] * int(repeats or 1)
    return counts


def expand_hosts(text: str) -> list[str]:
    """Expands a Slurm host list: `gpu[08-10],login` becomes gpu08, gpu09, gpu10 and login."""
    hosts = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        match = re.fullmatch(r"(.*?)\[([^\]]*)\](.*)", pattern)
        if not match:
            hosts.append(pattern)
            continue
        for span in match[2].split(","):
            first, _, last = span.partition("-")
            for number in range(int(first), int(last or first) + 1):
                hosts += expand_hosts(f"{match[1]}{number:0{len(first)}}{match[3]}")
    return hosts

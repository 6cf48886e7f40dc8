"""Runs the real TPU compiler, which comes with JAX and needs no TPU, in a subprocess.

The subprocess runs this file as a script, so the file must not import `classifier` at the top.
"""

import json
import os
import re
import subprocess
import sys
from typing import Any

# `./run.sh install-tpu-check` puts JAX here, separate from the libtpu that TensorFlow needs.
_JAX_FOLDER = os.path.join(sys.prefix, "tpu-check")


def ask(topology: str, module: str = "") -> dict[str, Any]:
    """Returns the topology's number of `devices` and their `kind`, and can compile a module.

    `module` is StableHLO text. Compiling it adds `temporary_bytes`, `held_bytes` and `flops` to the
    result, or else `error` and `is_memory`.
    """
    from classifier.errors import RunError, UserError, argument

    environment = os.environ | {
        "PYTHONPATH": _JAX_FOLDER,
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",  # Otherwise libtpu queries a cloud's metadata server.
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",  # Any valid type works: the topology decides.
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    command = [sys.executable, "-P", __file__, topology]
    process = subprocess.run(command, input=module, env=environment, capture_output=True, text=True)
    if process.returncode:
        raise RunError(f"the TPU compiler failed: {process.stderr.strip()[-600:]}")
    report = json.loads(process.stdout.splitlines()[-1])
    if "mistake" in report:
        raise UserError(f"{argument('tpu_topology')}: {report['mistake']}")
    return report


def _query_compiler(topology: str, module: str) -> dict[str, Any]:
    """Does the work of `ask` inside the subprocess. A user's error is returned as `mistake`."""
    try:
        import libtpu  # noqa: F401
        from jax.experimental import topologies
        from jax.interpreters import mlir
        from jaxlib import xla_client
    except ImportError:
        return {"mistake": "needs ./run.sh install-tpu-check, or the `tpu-check` extra."}
    try:
        devices = topologies.get_topology_desc(topology, "tpu").devices
    except RuntimeError:
        return {
            "mistake": f"{topology} is not a known topology. Write it like v5e:2x2 or v4:2x2x1."
        }
    report = {"devices": len(devices), "kind": devices[0].device_kind}
    if not module:
        return report
    try:
        first_device = xla_client.DeviceList((devices[0],))
        with mlir.make_ir_context():
            parsed = mlir.ir.Module.parse(module)
            program = devices[0].client.compile(parsed, first_device, xla_client.CompileOptions())
    except RuntimeError as error:
        reason = re.sub(r"\s+", " ", str(error).split("\n\n")[0])[:400]
        return report | {"error": reason, "is_memory": "RESOURCE_EXHAUSTED" in reason}
    memory = program.get_compiled_memory_stats()
    held_bytes = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return report | {
        "temporary_bytes": memory.temp_size_in_bytes,
        "held_bytes": held_bytes + memory.generated_code_size_in_bytes,
        "flops": program.cost_analysis()["flops"],
    }


if __name__ == "__main__":
    print(json.dumps(_query_compiler(sys.argv[1], sys.stdin.read())))

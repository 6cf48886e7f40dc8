"""Chooses the train step's kernels. Each is used only where it was measured to be faster."""

from classifier.models.kernels import convolutions, transformers
from classifier.models.network import Network
from classifier.runtime import hardware


def speed_up(network: Network, device: str, precision: str) -> None:
    """Patches the network's layers to use the fastest gradients for this device and precision."""
    model = network.model
    flags = hardware.cpu_flags()
    if (device, precision) == ("CPU", "bfloat16"):
        convolutions.use_matrix_products(model, every_pointwise="amx_bf16" in flags)
    elif (device, precision) == ("CPU", "float32"):
        if network.is_built_in:
            transformers.use_fewer_passes(model)
        if "avx2" in flags and "avx512f" not in flags:
            convolutions.use_winograd(model)

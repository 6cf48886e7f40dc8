"""Declares the sections of `train` that turn on a training method. See `docs/methods.md`."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from classifier.config import values as v
from classifier.config.section import Choice, ConfigError, Section, option, validated


class SteppedRate(Section, name="stepped"):
    """Raises the pruning rate in steps, at given epochs."""

    boundaries: v.Amounts = option((), "The epochs at which the pruning rate changes.")
    rates: Annotated[tuple[v.Fraction, ...], v.Listed] = option(
        (0.0,), "The pruning rate for each interval. List one more rate than there are boundaries."
    )

    def check(self) -> None:
        if len(self.rates) != len(self.boundaries) + 1:
            raise ConfigError("rates", "should list one more value than boundaries.")
        for key in ("boundaries", "rates"):
            if any(a > b for a, b in itertools.pairwise(getattr(self, key))):
                raise ConfigError(
                    key, "should be in increasing order, because a pruned weight never returns."
                )


class CubicRate(Section, name="cubic"):
    """Raises the pruning rate on the cubic schedule of Zhu and Gupta (2017)."""

    initial: v.Fraction = option(
        0.0, "The pruning rate at `start_epoch`. Before that epoch the rate is 0."
    )
    final: v.Fraction = option(0.5, "The pruning rate from `end_epoch` on.")
    start_epoch: v.NonNegative = option(0.0, "The epoch at which pruning starts.")
    end_epoch: v.NonNegative = option(0.0, "The epoch at which the pruning rate reaches `final`.")

    def check(self) -> None:
        if self.end_epoch <= self.start_epoch:
            raise ConfigError("end_epoch", "should be set to an epoch after start_epoch.")
        if self.final < self.initial:
            raise ConfigError(
                "final",
                "is less than initial, but a pruned weight never returns. Raise final, or lower "
                "initial.",
            )


Rate = float | SteppedRate | CubicRate
_RATES = Choice.of(SteppedRate, CubicRate, default="cubic")


def _is_by_layer(value: Any) -> bool:
    """Tells whether a `rate` value maps layer names to rates, instead of being one schedule."""
    return isinstance(value, Mapping) and "name" not in value


def _parse_rate(value: Any) -> Rate:
    if isinstance(value, Mapping | Section):
        return _RATES.parse(value)
    return validated(pydantic.TypeAdapter(v.Fraction), value)


class Pruning(Section):
    """Configures magnitude pruning, which is on when `rate` is not 0."""

    rate: Any = option(
        0.0,
        "The target sparsity: the fraction of each kernel's weights that are set to zero. Give a "
        "number, a schedule `{name: cubic, initial, final, start_epoch, end_epoch}`, or a "
        "schedule `{name: stepped, boundaries, rates}`. To prune only some layers, give a "
        "section that maps each layer's name to a number or a schedule.",
    )
    scope: Literal["layer", "global"] = option(
        "layer",
        "`layer` ranks the weights of each kernel separately. `global` ranks the weights of all "
        "kernels together.",
    )
    every_epochs: v.Count = option(
        1,
        "Update the pruning masks every this many epochs, and at the start and the end of "
        "training.",
    )
    every_steps: v.Count | None = option(
        None, "Update the pruning masks every this many steps, instead of using `every_epochs`."
    )

    @property
    def by_layer(self) -> dict[str, Rate] | None:
        """Returns the rate of each named layer, or None if one rate applies to all layers."""
        return self.rate if _is_by_layer(self.rate) else None

    @property
    def is_scheduled(self) -> bool:
        """Tells whether any pruning rate follows a schedule, instead of being a constant."""
        rates = self.by_layer.values() if self.by_layer else [self.rate]
        return any(isinstance(rate, Section) for rate in rates)

    def check(self) -> None:
        if _is_by_layer(self.rate) and {"final", "end_epoch", "rates"} & set(self.rate):
            raise ConfigError("rate", "is a schedule without a name. Add name: cubic or stepped.")
        # A single rate for all layers is parsed under the layer name None.
        unparsed = self.rate if _is_by_layer(self.rate) else {None: self.rate}
        rates = {}
        for layer, value in unparsed.items():
            try:
                rates[layer] = _parse_rate(value or 0.0)
            except ConfigError as error:
                parents = ("rate", layer) if layer else ("rate",)
                raise error.under(*parents) from None
        object.__setattr__(self, "rate", rates.get(None, rates))
        if self.by_layer and self.scope == "global":
            raise ConfigError(
                "scope",
                "global ranks all kernels together, so it cannot use a rate for each layer. Give "
                "one rate, or set scope: layer.",
                "rate",
            )
        if self.every_steps and self.states("every_epochs"):
            raise ConfigError(
                "every_steps",
                "contradicts every_epochs. Remove one of the two keys.",
                "every_epochs",
                is_mutual=True,
            )


class ManifoldMixup(Section):
    """Configures manifold mixup, which mixes the hidden activations of pairs of examples."""

    layers: Annotated[tuple[str, ...], v.Listed] | None = option(
        None,
        "The layers whose output may be mixed, where `input` means the image itself. `auto` "
        "selects the input and the layers at a quarter and at half of the network's depth. null "
        "turns manifold mixup off.",
    )
    alpha: v.Positive = option(
        1.0,
        "The first parameter of Beta(alpha, beta), the distribution of the weight that an "
        "example keeps in its mix.",
    )
    beta: v.Positive = option(1.0, "The second parameter of Beta(alpha, beta).")
    clean_weight: v.NonNegative = option(
        1.0,
        "The weight of the loss on the unmixed examples, which is added to the loss on the mixed "
        "examples.",
    )

    def check(self) -> None:
        for key in ("alpha", "beta", "clean_weight"):
            if self.states(key) and not self.layers:
                raise ConfigError(
                    key,
                    "has no effect without layers. Set layers: auto, or remove the key.",
                    "layers",
                )


class SelfTraining(Section):
    """Configures gradual self-training on `unlabelled_dataset`."""

    epochs_per_stage: v.Count = option(10, "The number of passes over each unlabelled environment.")
    drop_least_confident: v.Fraction = option(
        0.1,
        "The fraction of each batch that is left out of the loss: the examples that the teacher "
        "is least confident about.",
    )
    temperature: v.Positive | None = option(
        None,
        "Train on soft labels: the teacher's softmax at this temperature. Default: train on the "
        "teacher's most likely class.",
    )

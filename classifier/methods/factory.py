"""Constructs the training methods that a config switches on."""

from classifier.config.model import Distill
from classifier.config.train import Train
from classifier.methods.base import Context, Method
from classifier.methods.distillation import Distillation
from classifier.methods.dynamics import Dynamics
from classifier.methods.manifold_mixup import ManifoldMixup
from classifier.methods.pruning import Pruning
from classifier.methods.self_training import SelfTraining


def make_methods(options: Train, distill: Distill, context: Context) -> list[Method]:
    """Returns the enabled methods, in the order in which their hooks run."""
    methods: list[Method] = []
    if options.pruning.rate:
        methods.append(Pruning(options.pruning, context))
    if options.dynamics:
        methods.append(Dynamics(context))
    if context.timeline.stage_steps:
        methods.append(SelfTraining(options.self_training, context))
    if context.teacher:
        methods.append(Distillation(distill, context.teacher, context))
    if options.manifold_mixup.layers:
        methods.append(ManifoldMixup(options.manifold_mixup, context))
    return methods

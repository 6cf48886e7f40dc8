"""Chooses the checkpoint that a run resumes from, when some checkpoints may be damaged."""

import logging

from classifier.errors import UserError, argument
from classifier.runs.checkpoints import Checkpoint, DamagedCheckpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec

log = logging.getLogger(__name__)


def recover(run: RunDirectory, spec: RunSpec) -> Checkpoint | None:
    """Returns the newest intact checkpoint, and sets all later checkpoints aside.

    Returns None if the run has never saved a checkpoint.
    """
    checkpoints = run.checkpoints
    for step in checkpoints.steps():
        if step > (spec.saved_step or 0) and not checkpoints.is_committed(step):
            checkpoints.delete(step)  # This save was interrupted.
    chosen, faults = checkpoints.newest_intact()
    if chosen is None:
        if faults or spec.saved_step:
            details = "; ".join(f"step {step}: {fault}" for step, fault in list(faults.items())[:3])
            raise UserError(
                f"{checkpoints.folder}: no checkpoint is whole ({details or 'all are gone'}). "
                f"Restore one from a copy, or start again with {argument('restart', True)}."
            )
        return None
    if spec.config.train.callbacks.enable_keep_best:
        chosen = _rewind_if_best_is_lost(run, chosen, faults)
    if (spec.saved_step or 0) > max([chosen.step, *faults]):
        log.warning(f"{checkpoints.path(spec.saved_step or 0)} is missing.")
    for step, fault in faults.items():
        log.warning(f"{checkpoints.path(step)}: {fault}. It is now {checkpoints.set_aside(step)}.")
    return chosen


def _rewind_if_best_is_lost(
    run: RunDirectory, chosen: Checkpoint, faults: dict[int, str]
) -> Checkpoint:
    """Returns the checkpoint to resume from, given that the best checkpoint may be damaged.

    A lost best model is trained again from an earlier checkpoint, if there is one. The checkpoints
    that this skips are added to `faults`.
    """
    best = chosen.best_step
    checkpoints = run.checkpoints
    # If `chosen` is not the newest checkpoint, its best may have been pruned in favour of a later
    # best. Training will reach that later best again.
    if best is None or best == chosen.step or (faults and best not in checkpoints.steps()):
        return chosen
    try:
        checkpoints.read(best)
        return chosen
    except DamagedCheckpoint as damage:
        earlier, _ = checkpoints.newest_intact(before=best)
        fault = damage.fault
    if earlier:
        later = [step for step in checkpoints.steps() if step > earlier.step]
        reason = f"the best checkpoint, step {best}, is damaged ({fault}) and is trained again"
        faults.update(dict.fromkeys(later, reason) | faults)
        return earlier
    log.warning(
        f"{checkpoints.path(best)} held the best model, but {fault}. The best is now chosen among "
        "later evaluations, and may differ from an uninterrupted run's."
    )
    chosen.metadata.progress.best = None
    return chosen

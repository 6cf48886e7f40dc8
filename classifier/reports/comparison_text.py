"""Words a `Comparison`, for the terminal and for its page."""

from collections.abc import Iterator

from classifier.errors import listing
from classifier.evaluation.comparison import Comparison
from classifier.text import count_images

_MAX_LISTED_CLASSES = 10


def verdict(comparison: Comparison) -> str:
    """States the outcome in a sentence or two."""
    test, task = comparison.test, comparison.task
    images = count_images(comparison.count)
    if not test:
        return (
            f"The models disagree on {len(comparison.changes):,} of {images}. Without labels, it "
            "is not known which model is better."
        )
    presentation = task.presentation
    outcome = "neither clearly better nor worse" if test.verdict == "undecided" else test.verdict
    before, after = (presentation.show(scores[task.main]) for scores in comparison.scores)
    difference = presentation.show_difference(test.difference) + presentation.difference_unit
    evidence = f"p = {test.p_value:.2g}"
    if test.interval:
        low, high = map(presentation.show_difference, test.interval)
        evidence = f"95% interval {low} to {high}; {evidence}"
    return (
        f"The new model is {outcome}: its {_in_words(task.main)} is {after} against {before} on "
        f"{images}, a difference of {difference} ({evidence})."
    )


def details(comparison: Comparison) -> Iterator[str]:
    """Yields sentences on the changed answers, the differing classes, and what is left out."""
    old, new, shared = comparison.old, comparison.new, comparison.shared
    yield from _describe_test(comparison)
    for title, side in (("new", new), ("old", old)):
        if own := [name for name in side.task.class_names if name not in shared]:
            described = listing(_describe_own_class(comparison, name) for name in own)
            yield f"Only the {title} model has {described}."
    if comparison.test and len(shared) < max(old.task.width, new.task.width):
        plural = comparison.examples.kind.plural
        yield f"The verdict is on the {plural} that both models have."
    if comparison.left_out:
        yield (
            f"Left out: {count_images(comparison.left_out)}. A model was trained on each, on a "
            "copy of it, or on its group."
        )
    for side in (old, new):
        if not side.knows_training_images:
            yield (
                f"{side.name} is not in its run, so it is not known whether that model was trained "
                "on these images."
            )
    yield from comparison.notes


def lines(comparison: Comparison) -> Iterator[str]:
    """Yields the text that the command prints."""
    yield verdict(comparison)
    yield from details(comparison)
    show = comparison.task.presentation.show
    if worse := comparison.worse_classes:
        yield f"The {_in_words(comparison.task.scoring.class_metric)} got worse for:"
        width = min(max(len(each.name) for each in worse), 30)
        for name, old, new, count in worse[:_MAX_LISTED_CLASSES]:
            assert old is not None and new is not None
            yield f"  {name:{width}}  {show(old)} to {show(new)}, on {count_images(count)}"
        if len(worse) > _MAX_LISTED_CLASSES:
            yield f"  and {len(worse) - _MAX_LISTED_CLASSES:,} more"
    for title, side in (("old", comparison.old), ("new", comparison.new)):
        refusals = f" It refuses {side.refused:.1%} of the images." if side.refused else ""
        yield (
            f"The {title} model, {side.name}, takes {side.cost.megabytes:,.1f} MB and "
            f"{side.cost.milliseconds:,.1f} ms an image on this machine.{refusals}"
        )


def _describe_test(comparison: Comparison) -> Iterator[str]:
    test = comparison.test
    if not test:
        return
    fixed, broken = int(test.is_fixed.sum()), int(test.is_broken.sum())
    if not comparison.task.presentation.has_names:
        yield f"Its error is smaller on {count_images(fixed)}, and larger on {broken:,}."
    else:
        yield f"It fixes {fixed:,} of the old model's answers, and breaks {broken:,}."
        if len(comparison.changes) == comparison.count:
            yield (
                "The models disagree on every one of these images. If the images were picked for "
                "that, the scores and the difference say little about other images."
            )
    if comparison.groups is not None:
        count = len(set(comparison.groups))
        yield f"The test allows for the images' groups, of which there are {count:,}."


def _describe_own_class(comparison: Comparison, name: str) -> str:
    """Gives the name of a class that only one model has, with that model's score if it has one."""
    metric, show = (
        _in_words(comparison.task.scoring.class_metric),
        comparison.task.presentation.show,
    )
    for each in comparison.classes:
        value = each.new if each.old is None else each.old
        if each.name == name and value is not None:
            return f"{name} ({metric} {show(value)} on {count_images(each.examples)})"
    return name


def _in_words(metric: str) -> str:
    return metric.replace("_", " ")

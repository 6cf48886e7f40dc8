"""Recognises the folder names and label values which say that an image has no label."""

import re
from collections.abc import Collection

from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.paths import composed

_NO_LABEL = re.compile(
    r"(nolabels?|(un|not|non)label+ed|(un|not)annotated|tolabel|tobelabel+ed|unsorted"
    r"|notsorted|tosort|tobesorted)"
    r"(images?|data|photos?|set)?"
)


def means_no_label(name: str) -> bool:
    """Tells whether a name such as `unlabeled` or `to sort` marks images without a label.

    `unknown`, `other` and `none` do not, because they are classes in many data sets.
    """
    return bool(_NO_LABEL.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def among(labels: Collection[str], context: ReadContext, are_codes: bool = False) -> set[str]:
    """Returns the labels that mean "no label", unless the config or a run has made them classes.

    `are_codes` says that the labels are stored as numbers. Then -1 means "no label" too, unless
    the only classes are -1 and 1.
    """
    markers = set(filter(means_no_label, labels))
    if are_codes and context.labels == "classes" and set(labels) - {""} != {"-1", "1"}:
        markers.add("-1")
    classes = {*context.rules.new_names, *context.trained_classes}
    if context.stored:
        classes.update(context.stored.class_names)
    return {label for label in markers if composed(label) not in classes}

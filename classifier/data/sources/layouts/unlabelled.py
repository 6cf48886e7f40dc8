"""Folders and values that say that an image has no label."""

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
    """`unknown`, `other` and `none` don't: they are classes in many data sets."""
    return bool(_NO_LABEL.fullmatch(re.sub(r"[\W_]", "", name.lower())))


def among(labels: Collection[str], context: ReadContext, are_codes: bool = False) -> set[str]:
    """Returns those that mean no label, unless the user or a stored run has made them classes.

    Where labels are stored as codes, -1 is one of those, but for the two classes -1 and 1.
    """
    found = set(filter(means_no_label, labels))
    if are_codes and context.labels == "classes" and set(labels) - {""} != {"-1", "1"}:
        found.add("-1")
    known = {*context.rules.new_names, *(context.stored.class_names if context.stored else ())}
    return {label for label in found if composed(label) not in known | set(context.trained_classes)}

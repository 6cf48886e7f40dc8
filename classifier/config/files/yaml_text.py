"""Parses YAML text into plain values, and records the line of each key.

Scalars stay text, because only the key's type tells whether `off` is a boolean or a strategy, and
whether `007` is a number or a folder. `typed` guesses the types for the few keys that have no
declared type.
"""

import dataclasses
import re
from typing import Any

import yaml

from classifier.config.section import Key
from classifier.errors import UserError
from classifier.text import decode_text

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 20_000  # counted with every alias expanded

NULLS = ("", "~", "null", "Null", "NULL", "None")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_STANDARD_TAGS = re.compile(
    r"tag:yaml\.org,2002:(str|int|float|bool|null|map|seq|merge|value|timestamp|python/tuple)"
)
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Unquoted(str):
    """Marks a scalar that was written without quotes, and so may be a number or a boolean."""


@dataclasses.dataclass
class Document:
    """Holds a YAML text's value, and the line of each key."""

    value: Any
    lines: dict[Key, int]
    blanks: set[Key]  # keys with nothing after the colon


def decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise UserError(
            f"{source}: is over {MAX_BYTES // 1024} KiB, which is too large for a config. Check "
            "that this is the right file."
        )
    return decode_text(data, source, "Save it as UTF-8.")


def parse(text: str, source: str) -> Document:
    """Parses one YAML document.

    Errors name `source` as the file or flag that the text came from.
    """
    # Text pasted from a web page may contain no-break spaces, which YAML treats as letters.
    text = re.sub(r"(?m)^[ \xa0]+|(?<=:)\xa0", lambda match: " " * len(match[0]), text)
    try:
        _check_size(text, source)
        root = yaml.compose(text, Loader=_Loader)
    except yaml.YAMLError as error:
        raise UserError(_syntax_message(error, text, source)) from None
    reader = _Reader(source)
    return Document(root and reader.read(root, ()), reader.lines, reader.blanks)


def typed(value: Any) -> Any:
    """Converts the unquoted scalars in `value` to numbers or booleans, if they look like them."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"[-+]?\d[\d_]{0,100}(?<!_)", value):
        return int(value.replace("_", ""))
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return _BOOLEANS.get(value.lower(), str(value))


def as_text(value: Any) -> Any:
    """Converts the unquoted scalars in `value` to ordinary strings."""
    if isinstance(value, dict):
        return {key: as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_text(item) for item in value]
    return str(value) if isinstance(value, Unquoted) else value


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that would be read back as something else."""

    def represent_text(self, text: str) -> yaml.Node:
        ambiguous = text in NULLS or typed(Unquoted(text)) != text or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if ambiguous else None)

    def represent_items(self, items: list[Any]) -> yaml.Node:
        flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(list, _Dumper.represent_items)


def _check_size(text: str, source: str) -> None:
    """Refuses YAML that is too deep or too large.

    The check reads the parser's event stream, because deep nesting would crash the code that builds
    the tree.
    """
    depth = 0
    for count, event in enumerate(yaml.parse(text, Loader=_Loader)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        line = event.start_mark.line if event.start_mark else 0
        _check_limits(depth, count // 2, f"{source}:{line + 1}")


def _check_limits(depth: int, values: int, place: str) -> None:
    if depth > MAX_DEPTH:
        raise UserError(f"{place}: is nested over {MAX_DEPTH} levels deep. Flatten it.")
    if values > MAX_VALUES:
        raise UserError(
            f"{place}: holds over {MAX_VALUES:,} values once aliases are expanded. Use fewer "
            "values or aliases."
        )


class _Reader:
    """Turns PyYAML's nodes into plain values, and refuses a key that is set twice."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.lines: dict[Key, int] = {}
        self.blanks: set[Key] = set()
        self.values = 0

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}:{node.start_mark.line + 1}"

    def read(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self.values += 1
        _check_limits(depth, self.values, self.place(node))
        if not _STANDARD_TAGS.fullmatch(node.tag):
            raise UserError(
                f"{self.place(node)}: {'.'.join(key)}: remove the tag {node.tag}. A config "
                "supports only standard YAML tags."
            )
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*key, str(i)), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and node.style:
            return node.value
        if not node.value:
            self.blanks.add(key)
        return None if node.value in NULLS else Unquoted(node.value)

    def mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        """Reads a mapping. Its own keys override the keys that `<<` merges into it."""
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        line_by_name: dict[str, int] = {}
        for name_node, value_node in node.value:
            name, place = name_node.value, self.place(name_node)
            if not isinstance(name, str):
                raise UserError(f"{place}: a key should be a word. Check the brackets.")
            if name in line_by_name:
                raise UserError(
                    f"{place}: {'.'.join((*key, name))}: is already set on line "
                    f"{line_by_name[name]}. Merge the two, or remove one."
                )
            line_by_name[name] = name_node.start_mark.line + 1
            if name != "<<":
                explicit[name] = self.read(value_node, (*key, name), depth)
                continue
            sources = self.read(value_node, key, depth)
            for source in sources if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise UserError(f"{place}: `<<` should name a section, as in `<<: *common`.")
                merged = source | merged
        self.lines.update({(*key, name): line for name, line in line_by_name.items()})
        return merged | explicit


def _syntax_message(error: yaml.YAMLError, text: str, source: str) -> str:
    """Turns a PyYAML error into a message with the line number and a likely fix."""
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"{source}: is not a text file. Save it as UTF-8."
    lines = text.splitlines() or [""]
    number = min(mark.line, len(lines) - 1)
    line, problem = lines[number], getattr(error, "problem", "")
    if "\t" in line:
        fix = "YAML does not allow a tab here. Use spaces."
    elif "escape" in problem or "hex" in problem:
        fix = "a backslash in double quotes starts an escape. Use single quotes."
    elif "nesting depth" in problem:
        fix = f"is nested over {MAX_DEPTH} levels deep. Flatten it."
    elif "another document" in problem:
        fix = "a config is one YAML document. Remove this `---`."
    else:
        fix = f"{problem}. Check the indentation, the brackets, and the space after each colon."
    return f"{source}:{number + 1}: near {line.strip()[:40]!r}: {fix}"

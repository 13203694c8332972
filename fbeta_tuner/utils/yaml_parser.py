"""Parse YAML into lists, dicts and strings, without inferring the types of unquoted scalars.

YAML 1.1 infers types from spelling: `1e-4` is text, `no` is false and `010` is 8. Here the
setting that receives a scalar decides its type, so a class may be called `no` or `010`.
"""

import re
from typing import Any

import yaml

from fbeta_tuner.utils.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 50_000  # with aliases expanded

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_HINTS = {"\t": " Use spaces, not tabs.", "`": " Remove any Markdown ``` lines."}
_NO_BREAK_SPACE_HINT = "It contains no-break spaces (U+00A0). Replace them with spaces."
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?")


class PlainScalar(str):
    """An unquoted scalar."""

    def infer_value(self) -> bool | int | float | str:
        """Return the boolean, number or string that the text spells.

        Raises:
            ValueError: The text is two integers around a comma, which is ambiguous.
        """
        if re.fullmatch(r"[-+]?\d+(_\d+)*", self):
            return int(self)
        if _NUMBER.fullmatch(self):
            return float(self)
        if re.fullmatch(r"[-+]?\d+,\d+", self):
            raise ValueError(f"write {self} with a decimal point, or as a list in [brackets]")
        return _BOOLEANS.get(self.lower(), str(self))


class _DepthLimitedLoader(yaml.SafeLoader):
    """Rejects deep nesting while composing, before it can overflow the stack."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise InputError(f"is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def parse_yaml(text: bytes | str, source_name: str) -> Any:
    """Parse one YAML document.

    Args:
        text: The document. Bytes may be UTF-8 or UTF-16.
        source_name: The file or option that error messages name.

    Returns:
        Nested lists and dicts whose leaves are None, `str` (quoted) or `PlainScalar` (unquoted).

    Raises:
        InputError: The syntax is invalid, a key is repeated, or a size limit is exceeded.
    """
    try:
        if len(text) > MAX_BYTES:
            raise InputError(f"is over the limit of {MAX_BYTES:,} bytes")
        node = yaml.compose(text, _DepthLimitedLoader)
        return None if node is None else _NodeConverter().convert(node, ())
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        buffer = getattr(error.problem_mark, "buffer", None) or ""
        character = buffer[getattr(error.problem_mark, "pointer", 0) :][:1]
        hint = f" {_NO_BREAK_SPACE_HINT}" if "\xa0" in buffer else _HINTS.get(character, "")
        raise InputError(f"{source_name}: {line}not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(
            f"{source_name}: not readable text ({error.reason}). Save it as UTF-8."
        ) from None
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from None
    except (ValueError, OverflowError):  # PyYAML does not check the range of an escape
        raise InputError(
            f"{source_name}: not valid YAML: a \\U escape is out of range. Put a path with "
            "backslashes in single quotes."
        ) from None


class _NodeConverter:
    """Converts a node graph, counting values so that aliases cannot expand without limit."""

    def __init__(self) -> None:
        self.value_count = 0

    def convert(self, node: yaml.Node, path: tuple[str, ...]) -> Any:
        self.value_count += 1
        if self.value_count > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(f"expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise InputError(
                f"line {node.start_mark.line + 1}: tags such as {node.tag} are not supported"
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*path, str(i))) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path)
        assert isinstance(node, yaml.ScalarNode)
        if node.style:
            return node.value
        if node.tag.endswith(":null"):
            return None
        if node.value.startswith(tuple("\u201c\u201d\u2018\u2019")):
            raise InputError(f"{'.'.join(path)}: {node.value} has curly quotes. Use straight ones.")
        if ":\xa0" in node.value:  # meant as `key: value`, but YAML reads it as one scalar
            raise InputError(f"line {node.start_mark.line + 1}: {_NO_BREAK_SPACE_HINT}")
        return PlainScalar(node.value.strip())

    def _convert_mapping(self, node: yaml.MappingNode, path: tuple[str, ...]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"line {line}: a key must be a scalar")
            key = key_node.value.strip()
            if key in explicit:
                raise InputError(f"line {line}: {'.'.join((*path, key))} is given twice. Keep one.")
            value = self.convert(value_node, (*path, key))
            if key != "<<":
                explicit[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise InputError(f"line {line}: << takes a mapping")
                merged = source | merged
        return merged | explicit

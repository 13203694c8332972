"""One short refusal for any number of unusable images."""

import os
import re
from collections import Counter
from collections.abc import Mapping

from fbeta_tuner.data.source import MAX_LISTED_ERRORS, get_natural_sort_key
from fbeta_tuner.utils.cache import open_cache_directory
from fbeta_tuner.utils.errors import InputError, format_count

# The likely cause of many files that fail for one reason, by a part of that reason.
_CAUSES = {
    "No such file": "Paths in a manifest are relative to it. Check that the images were extracted.",
    "empty": "A copy or download was probably interrupted, or the files are not yet synchronized.",
    "truncated": "A copy or download was probably interrupted.",
    "Permission denied": "Check the files' owner and permissions.",
}


def raise_decode_errors(errors: Mapping[str, str], prefix: str = "") -> None:
    """Raise an InputError for the images in `errors`, if there are any.

    It names the first few and their common cause. A longer list goes to a file in the cache.

    Args:
        errors: The reason for each unusable image, by name.
        prefix: Starts the message.
    """
    if not errors:
        return
    names = sorted(errors, key=get_natural_sort_key)
    lines = [f"{name}: {errors[name]}" for name in names]
    if len(names) > MAX_LISTED_ERRORS:
        content = "\n".join(lines).encode(errors="backslashreplace") + b"\n"
        path = open_cache_directory("errors", content) / "unusable_images.txt"
        path.write_bytes(content)
        lines = [
            *lines[:MAX_LISTED_ERRORS],
            f"and {len(names) - MAX_LISTED_ERRORS} more, listed in {path}",
            *_describe_common_cause(errors),
        ]
    header = f"{prefix}{format_count(len(errors), 'image')} can't be used. Fix or remove them:"
    raise InputError("\n  ".join([header, *lines]))


def _describe_common_cause(errors: Mapping[str, str]) -> list[str]:
    """Return a line on the reason that most of `errors` share, apart from its numbers."""
    kinds = {name: re.sub(r"-?\d[\d.e+-]*", "", reason) for name, reason in errors.items()}
    kind, count = Counter(kinds.values()).most_common(1)[0]
    if 2 * count <= len(errors):
        return []
    names = [name for name in errors if kinds[name] == kind]
    directory, *others = {os.path.dirname(name) for name in names}
    location = f" in {directory}" if directory and not others else ""
    cause = next((cause for part, cause in _CAUSES.items() if part in kind), "")
    reason = errors[min(names, key=get_natural_sort_key)].rstrip(".")
    return [f"{count} of them{location} have the same problem: {reason}. {cause}".rstrip()]

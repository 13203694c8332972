"""The exceptions that a command reports without a traceback, and helpers for their messages."""

import difflib
import importlib.util
import re
from collections.abc import Iterable


class InputError(ValueError):
    """The user's input was refused (exit status 2)."""


class RunError(RuntimeError):
    """The run or its verification failed (exit status 1)."""


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name closest to `name`, or lists them all."""
    names = list(valid_names)
    matches = difflib.get_close_matches(name.lower(), names, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."


def format_count(count: int, noun: str) -> str:
    """Return a count with a regular noun, such as "1 trial" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file or class name cannot send terminal commands."""
    return re.sub(
        r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


def format_install_hint(extra: str) -> str:
    """Return the sentence that says how to install the optional dependency group `extra`."""
    return (
        f"In the fbeta-tuner checkout, run: make install EXTRAS={extra} (add any extras that you "
        f'already use, after commas), or in your own environment: pip install ".[{extra}]"'
    )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Check that the modules of an optional dependency group are installed, without importing them.

    Args:
        extra: The name of the group in pyproject.toml.
        purpose: The subject of the error message, such as "ONNX export".
        *modules: Top-level module names.

    Raises:
        InputError: A module is missing.
    """
    if not all(importlib.util.find_spec(module) for module in modules):
        raise InputError(f"{purpose} needs the '{extra}' extra. {format_install_hint(extra)}")

"""Record which parameters a custom model's function reads.

Candidates that differ only in unread parameters, such as the trainer's learning rate, have the
same graph and can share a compiled function.
"""

import weakref
from collections.abc import Callable
from typing import Any

from fbeta_tuner.spaces.parameters import Params


class ParamTracker:
    """Creates the dicts that a function receives, and collects the names read from them."""

    def __init__(self) -> None:
        self.read_names: set[str] = set()
        self.has_read_all = False
        self._references: list[weakref.ref[_TrackedParams]] = []

    def track_params(self, params: Params) -> Params:
        """Return a copy of `params` whose reads are recorded."""
        tracked = _TrackedParams(params)
        tracked.tracker = self
        self._references.append(weakref.ref(tracked))
        return tracked

    def get_unread_names(self, params: Params) -> set[str]:
        """Return the names in `params` that have certainly not been read so far."""
        return set() if self.has_read_all else params.keys() - self.read_names

    def get_read_params(self, params: Params) -> Params | None:
        """Return the entries of `params` that were read, or None if any of them may have been.

        A dict that is still referenced, for example by a layer, may be read later in training.
        """
        if self.has_read_all or any(reference() is not None for reference in self._references):
            return None
        return {name: value for name, value in params.items() if name in self.read_names}


class _TrackedParams(dict[str, Any]):
    tracker: ParamTracker

    def __reduce__(self) -> tuple[type, tuple[Params]]:
        """Copy and pickle as a plain dict."""
        return dict, (dict(self.items()),)


def _wrap_method(name: str, reads_one_key: bool) -> Callable[..., Any]:
    def method(self: _TrackedParams, *args: Any, **kwargs: Any) -> Any:
        if reads_one_key:
            self.tracker.read_names.add(args[0])
        else:
            self.tracker.has_read_all = True
        return getattr(dict, name)(self, *args, **kwargs)

    return method


# Overriding __iter__ also makes dict(params) and **params go through keys().
for _name in ("__contains__", "__getitem__", "get", "pop", "setdefault"):
    setattr(_TrackedParams, _name, _wrap_method(_name, reads_one_key=True))
for _name in (
    *("__eq__", "__iter__", "__len__", "__ne__", "__or__", "__repr__", "__reversed__", "__ror__"),
    *("copy", "items", "keys", "popitem", "values"),
):
    setattr(_TrackedParams, _name, _wrap_method(_name, reads_one_key=False))

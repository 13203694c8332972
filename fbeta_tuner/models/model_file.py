"""Locate, fingerprint and import the code of a custom model."""

import functools
import importlib.util
import inspect
import modulefinder
import sys
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from fbeta_tuner.utils.errors import InputError, format_suggestion


class _SourceFinder(modulefinder.ModuleFinder):
    """Records namespace packages (directories without __init__.py), on which the base fails."""

    namespace_directories: frozenset[Path] = frozenset()

    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        try:
            return super().find_module(name, path, parent)
        except AttributeError:
            self.namespace_directories |= {Path((path or vars(self)["path"])[0], name)}
            raise ImportError(name) from None


@dataclass(frozen=True)
class ModelFile:
    """A function, class or instance that a Python file defines.

    Attributes:
        path: The file.
        name: The name of the object in it.
        sources: The contents of that file and of the local modules that it imports, by path
            relative to its directory.
    """

    path: Path
    name: str
    sources: dict[str, bytes] = field(compare=False)

    @classmethod
    def read(cls, reference: str) -> "ModelFile":
        """Read the sources for a reference such as `my_models.py:build`, without running them.

        Raises:
            InputError: The reference is malformed, or a file is missing or has a syntax error.
        """
        stem, separator, name = reference.rpartition(".py:")
        path = Path(f"{stem}.py")
        if not separator or not name.isidentifier():
            raise InputError(f"model: name the function too, as in {Path(reference).stem}.py:build")
        if not path.is_file():
            raise InputError(f"model: there is no file {path}")
        finder = _SourceFinder([str(path.parent)])
        try:
            finder.run_script(str(path))
        except SyntaxError as error:
            raise InputError("".join(traceback.format_exception_only(error)).rstrip()) from None
        files = {Path(file) for m in finder.modules.values() if (file := vars(m)["__file__"])}
        for directory in finder.namespace_directories:
            files.update(directory.glob("*.py"))
        sources = {f.relative_to(path.parent).as_posix(): f.read_bytes() for f in sorted(files)}
        return cls(path, name, sources)

    def copy_to_directory(self, directory: Path) -> "ModelFile":
        """Write the sources into `directory`, and return the reference to that copy."""
        for name, source in self.sources.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source)
        return replace(self, path=directory / self.path.name)

    def load_object(self) -> object:
        """Import the file, once per process, and return the named object.

        Raises:
            InputError: The file does not define `name`.
        """
        namespace = vars(import_file(self.path))
        if self.name not in namespace:
            callables = [name for name, value in namespace.items() if callable(value)]
            suggestion = format_suggestion(self.name, callables)
            raise InputError(f"model: {self.path} has no '{self.name}'. {suggestion}")
        return namespace[self.name]


@functools.cache
def import_file(path: Path) -> ModuleType:
    """Import a Python file, with its directory on `sys.path`.

    Raises:
        InputError: `path` is not a Python file.
    """
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module


def describe_code(code: Any) -> str:
    """Return the source of an object passed from Python, and the scalars that are bound to it.

    Run signatures hash this text, so a change to its format stops existing runs from resuming.
    """
    if isinstance(code, functools.partial):
        return describe_code(code.func) + _format_scalars([*code.args, *code.keywords.values()])
    values: list[object] = []
    if inspect.isroutine(code):
        closure = inspect.getclosurevars(code)
        values = [*closure.nonlocals.values(), *closure.globals.values()]
    elif not inspect.isclass(code):
        values, code = list(vars(code).values()), type(code)
    try:
        return inspect.getsource(code) + _format_scalars(values)
    except (OSError, TypeError):  # defined in an interactive session
        bytecode = getattr(getattr(code, "build", code), "__code__", None)
        constants = [*bytecode.co_names, *bytecode.co_consts] if bytecode else []
        return _format_scalars([*constants, *values])


def _format_scalars(values: list[object]) -> str:
    return repr([value for value in values if isinstance(value, int | float | str)])

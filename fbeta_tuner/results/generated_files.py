"""config.yaml and trials.csv, which are generated from state.db and which users open and edit."""

import hashlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path

from fbeta_tuner.utils.files import write_text

PREVIOUS_DIRECTORY = "previous"
DIGEST_MANIFEST = ".fbeta-tuner.digests.json"  # the digests of what was written, by file name


class GeneratedFiles:
    """Replaces the generated files of the run directory `path`, and never loses an edit.

    Attributes:
        notes: A sentence for each edited file that was copied, and each file that is out of date,
            by file name.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: dict[str, str] = {}

    def write_file(self, name: str, text: str) -> bool:
        """Replace the file `name` atomically. An edited file is first copied to previous/.

        Returns:
            False if the system refused, as Windows does while a spreadsheet has the file open.
        """
        path, new_digest = self.path / name, _hash_text(text)
        try:
            old_digest = _hash_file(path)
            if old_digest != new_digest:
                if old_digest and old_digest not in self._load_digests().get(name, ()):
                    self._archive_file(path)
                # Both digests are valid until the next write, since a kill may leave either file.
                self._save_digests(name, [old_digest, new_digest])
                write_text(path, text)
            elif new_digest not in self._load_digests().get(name, ()):
                self._save_digests(name, [new_digest])
        except PermissionError:
            self.notes[name] = (
                f"{name} is out of date: it is read-only, or open in another program. Close it, "
                "and run the same command to update it."
            )
            return False
        self.notes.pop(name, None)
        return True

    def adopt_files(self, render_texts: Callable[[], dict[str, str]]) -> None:
        """Record the expected contents by file name, if the run predates the manifest."""
        if not (self.path / DIGEST_MANIFEST).exists():
            for name, text in render_texts().items():
                self._save_digests(name, [_hash_text(text)])

    def is_unedited(self, name: str) -> bool:
        """Return whether the file `name` has a content that the manifest records."""
        return _hash_file(self.path / name) in self._load_digests().get(name, ())

    def _archive_file(self, path: Path) -> None:
        names = (f"{path.stem}-{number}{path.suffix}" for number in itertools.count(1))
        directory = self.path / PREVIOUS_DIRECTORY / "edited"
        target = next(directory / name for name in names if not (directory / name).exists())
        directory.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
        relative_path = target.relative_to(self.path).as_posix()
        self.notes[relative_path] = (
            f"{path.name} differed from what this release writes, so it may have been edited. "
            f"That version is kept as {relative_path}."
        )

    def _load_digests(self) -> dict[str, list[str | None]]:
        """A missing or damaged manifest claims no file, so each one is copied."""
        try:
            manifest = json.loads((self.path / DIGEST_MANIFEST).read_bytes())
            return {name: list(digests) for name, digests in dict(manifest).items()}
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _save_digests(self, name: str, digests: list[str | None]) -> None:
        manifest = self._load_digests() | {name: [digest for digest in digests if digest]}
        write_text(self.path / DIGEST_MANIFEST, json.dumps(manifest))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).hexdigest()


def _hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None

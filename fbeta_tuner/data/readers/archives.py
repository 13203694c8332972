"""A zip file of class directories, which is extracted into the disk cache."""

import shutil
import zipfile
import zlib
from pathlib import Path

from fbeta_tuner.data.readers.directories import read_directory
from fbeta_tuner.data.source import Reader, ReadOptions, Source
from fbeta_tuner.utils.cache import open_cache_directory
from fbeta_tuner.utils.errors import InputError

MAX_EXPANSION_RATIO = 200  # of an archive that extracts to more than 1 GB


def read_archive(path: Path, options: ReadOptions) -> Source:
    """Extract the files that the cache lacks, and read them as a directory.

    Raises:
        InputError: The archive is corrupt, encrypted or too large, or its layout is refused.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            key = ascii([(member.filename, member.CRC, member.file_size) for member in members])
            directory = open_cache_directory("archive", key) / path.name
            missing = [member for member in members if not _is_extracted(member, directory)]
            byte_count = sum(member.file_size for member in missing)
            plausible_count = max(10**9, MAX_EXPANSION_RATIO * path.stat().st_size)
            limit = min(plausible_count, shutil.disk_usage(directory.parent).free)
            if byte_count > limit:
                raise InputError(
                    f"{path}: extracts to {byte_count / 1e9:.1f} GB, over the limit of "
                    f"{limit / 1e9:.1f} GB. Extract it yourself, and pass the directory."
                )
            directory.mkdir(exist_ok=True)
            for member in missing:
                Path(archive.extract(member, directory)).chmod(0o600)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: not a readable zip file: {error}.") from None
    return read_directory(directory, options)


READER = Reader(
    "a .zip file of class directories",
    lambda path: path.suffix.lower() == ".zip" and path.is_file(),
    read_archive,
)


def _is_extracted(member: zipfile.ZipInfo, directory: Path) -> bool:
    path = directory / member.filename.lstrip("/")
    return path.is_file() and path.stat().st_size == member.file_size

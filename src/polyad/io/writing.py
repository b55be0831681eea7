"""Atomic writes, with checks that protect the input data and files that polyad did not write."""

import os
import secrets
import stat
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from polyad.errors import InputError

Writer = Callable[[BinaryIO], object]  # Writes the contents of one file to a binary stream.

MANIFEST_SUFFIX = ".polyad"  # That of the hidden file with the hashes of an export.
# Ends the name of the file that exists only while the files of an export are being replaced.
JOURNAL_SUFFIX = f".incomplete{MANIFEST_SUFFIX}"
# Output formats that a directory reader ignores, so that they may be written among its input.
NON_SAMPLE_SUFFIXES = (".npz", ".mat", ".html")


def require_writable(path: Path, source: Path | None) -> None:
    """Raise InputError if `path` cannot be written as a file, or would alter the input data.

    Args:
        path: The output file. Its directory must exist, and it must not be read-only.
        source: The file or directory that the data was read from, if any. `path` must not be that
            file, nor in that directory unless its suffix is in `NON_SAMPLE_SUFFIXES`.
    """
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: there is no directory {path.parent}.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} cannot be written: it is not a file.")
    if path.exists() and not path.stat().st_mode & stat.S_IWUSR:  # A rename ignores permissions.
        raise InputError(f"{path} is read-only, so it is never replaced. Choose another name.")
    if source is None or not source.exists():
        return
    if path.exists() and path.samefile(source):
        raise InputError(f"{path} is the input, and is never replaced. Choose another name.")
    if source in path.resolve().parents and path.suffix.lower() not in NON_SAMPLE_SUFFIXES:
        raise InputError(f"{path} would be among the input files in {source}. Write it elsewhere.")


def require_replaceable(path: Path, is_polyad_output: Callable[[Path], bool]) -> None:
    """Raise InputError if `path` is a non-empty file for which `is_polyad_output` returns False."""
    if path.is_file() and path.stat().st_size > 0 and not is_polyad_output(path):
        raise InputError(
            f"{path} is not a result of polyad, so it is never replaced. Choose another name."
        )


def write_files(
    writers: Mapping[Path, Writer], source: Path | None = None, stale_paths: Sequence[Path] = ()
) -> list[Path]:
    """Write each file to a temporary path, and rename them all once all are complete.

    A file that is replaced keeps its permissions. Once the renames have begun, they are completed
    before a KeyboardInterrupt or SystemExit propagates. They follow the order of `writers`, and a
    journal among these is deleted last, so that it remains after a crash.

    Args:
        writers: The writer of each file, by its path.
        source: The file or directory of the input data, which `require_writable` protects.
        stale_paths: Files of an earlier export, to delete afterwards unless they were rewritten.

    Returns:
        The paths written, except for manifests.

    Raises:
        InputError: If a path fails `require_writable`, or the operating system reports an error.
    """
    for path in (*writers, *stale_paths):
        require_writable(path, source)
    # A rename is atomic only within a file system, so each is in the directory of its target.
    temporary_paths = {
        path: path.resolve().with_name(f".polyad-{secrets.token_hex(6)}.tmp") for path in writers
    }
    try:
        for path, write in writers.items():
            with temporary_paths[path].open("xb") as stream:
                if path.exists():
                    temporary_paths[path].chmod(path.stat().st_mode)
                write(stream)
                stream.flush()
                os.fsync(stream.fileno())
        try:
            _commit_files(temporary_paths, stale_paths)
        except (KeyboardInterrupt, SystemExit):
            _commit_files(temporary_paths, stale_paths)
            raise
    except OSError as error:
        raise _build_write_error(path, error) from error
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)
    return [path for path in writers if path.suffix != MANIFEST_SUFFIX]


def _commit_files(temporary_paths: Mapping[Path, Path], stale_paths: Sequence[Path]) -> None:
    """Rename `temporary_paths` to their keys, then delete `stale_paths`, and then any journal.

    It is idempotent, so a second call completes an interrupted one.
    """
    journal_paths = [path for path in temporary_paths if path.name.endswith(JOURNAL_SUFFIX)]
    output_paths = [path for path in temporary_paths if path not in journal_paths]
    try:
        for path, temporary_path in temporary_paths.items():
            if temporary_path.exists():
                temporary_path.replace(path.resolve())
        for path in (*stale_paths, *journal_paths):
            if path.exists() and not any(map(path.samefile, output_paths)):
                path.unlink()
    except OSError as error:
        raise _build_write_error(path, error) from error


def _build_write_error(path: Path, error: OSError) -> InputError:
    """Return the InputError for an `error` of the operating system in writing `path`."""
    return InputError(f"{path} cannot be written: {error.strerror or error}.")

"""Manifests: the SHA-256 hashes of the files of one export, in a hidden file next to them.

A later export replaces or removes only files that still match their hash. `export_path` is the path
that names an export, such as fit.csv, whose manifest is .fit.csv.polyad.

While the files are being replaced, a journal, fit.csv.incomplete.polyad, lists both the old and the
new hashes. After a crash it marks the export as incomplete, and lets the next export repair it.
"""

import hashlib
import io
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from polyad.errors import InputError
from polyad.io.text import read_text
from polyad.io.writing import JOURNAL_SUFFIX, MANIFEST_SUFFIX, Writer, require_replaceable

# A hash and a file name, in the format of sha256sum.
MANIFEST_LINE_PATTERN = re.compile(r"(?m)^([0-9a-f]{64})  (.+)\n")


def find_unchanged_files(export_path: Path) -> list[Path]:
    """Return the files that match a hash in the manifest or journal of `export_path`, sorted."""
    entries = _read_entries(export_path)
    names = {name for _, name in entries}
    return sorted(
        path
        for path in export_path.parent.iterdir()
        if path.name in names
        and path.is_file()
        and (_compute_sha256(path.read_bytes()), path.name) in entries
    )


def require_unchanged(export_path: Path, paths: Iterable[Path]) -> None:
    """Raise InputError if one of `paths` exists and does not match the manifest of `export_path`.

    It also raises if another kind of file has the name of the manifest or the journal.
    """
    require_replaceable(_get_manifest_path(export_path), _is_manifest)
    require_replaceable(_get_journal_path(export_path), _is_manifest)
    unchanged_paths = find_unchanged_files(export_path)
    for path in paths:
        if path.exists() and not any(map(path.samefile, unchanged_paths)):
            raise InputError(
                f"{path} is not a result of polyad, or has been modified, or is from polyad 0.1.0, "
                "so it is never replaced. Move it, or choose another name."
            )


def add_manifest_writer(export_path: Path, writers: Mapping[Path, Writer]) -> dict[Path, Writer]:
    """Return writers for a journal, the files of `writers` and their manifest, in that order.

    Each of `writers` is run now, into memory, so that its output can be hashed.

    Raises:
        InputError: If a file would replace one that `require_unchanged` protects.
    """
    require_unchanged(export_path, writers)
    contents = {}
    for path, write in writers.items():
        buffer = io.BytesIO()
        write(buffer)
        contents[path] = buffer.getvalue()
    entries = [(_compute_sha256(data), path.name) for path, data in contents.items()]
    journal_entries = sorted(_read_entries(export_path).union(entries))
    contents = {
        _get_journal_path(export_path): _format_manifest(journal_entries),
        **contents,
        _get_manifest_path(export_path): _format_manifest(entries),
    }
    return {path: partial(_write_bytes, data) for path, data in contents.items()}


def _get_manifest_path(export_path: Path) -> Path:
    """Return the path of the hidden manifest: .fit.csv.polyad for fit.csv."""
    return export_path.with_name(f".{export_path.name}{MANIFEST_SUFFIX}")


def _get_journal_path(export_path: Path) -> Path:
    """Return the path of the journal: fit.csv.incomplete.polyad for fit.csv."""
    return export_path.with_name(f"{export_path.name}{JOURNAL_SUFFIX}")


def _format_manifest(entries: Iterable[tuple[str, str]]) -> bytes:
    """Return the contents of a manifest or journal with these (hash, file name) pairs."""
    text = "".join(f"{digest}  {name}\n" for digest, name in entries)
    return text.encode(errors="surrogateescape")


def _read_entries(export_path: Path) -> set[tuple[str, str]]:
    """Return the (hash, file name) pairs in the manifest and the journal of `export_path`."""
    paths = _get_manifest_path(export_path), _get_journal_path(export_path)
    return {
        entry for path in paths for entry in MANIFEST_LINE_PATTERN.findall(_read_manifest(path))
    }


def _read_manifest(manifest_path: Path) -> str:
    """Return the text of a manifest, or "" if there is no such file."""
    if not manifest_path.is_file():
        return ""
    return read_text(manifest_path, errors="surrogateescape")


def _is_manifest(path: Path) -> bool:
    """Return True if the file consists only of lines with a hash and a file name."""
    return not MANIFEST_LINE_PATTERN.sub("", _read_manifest(path))


def _compute_sha256(data: bytes) -> str:
    """Return the SHA-256 hash of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def _write_bytes(data: bytes, stream: BinaryIO) -> None:
    """Write `data` to `stream`. With `data` bound, this is a `Writer`."""
    stream.write(data)

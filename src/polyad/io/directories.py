"""Reader of a directory with one table or image per sample, stacked on axis 0 in natural order."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from natsort import natsorted, ns

from polyad.errors import InputError
from polyad.io.images.files import read_image
from polyad.io.options import ReadOptions
from polyad.io.stacks import stack_samples
from polyad.io.stored import TEXT_SUFFIXES, StoredArray, wrap_read_errors
from polyad.io.tables.files import read_text_arrays, read_workbook_arrays

# The suffixes of the files in each stack, by the name that `variable=` selects it with.
SUFFIXES_BY_STACK_NAME = {
    "matrices": {*TEXT_SUFFIXES, ".xlsx"},
    "images": {
        *(".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp"),
        *(".pgm", ".ppm", ".pbm", ".tif", ".tiff"),
    },
}
# Spreadsheet formats without a reader. They raise, so that no sample is skipped silently.
UNSUPPORTED_SUFFIXES = {".xls", ".ods"}
# Hidden files, Office lock files, macOS archive metadata, READMEs and licences are not samples.
IGNORED_NAME_PATTERN = re.compile(
    r"(\.|~\$).*|__macosx|(readme|licen[cs]e)(\.\w+)?", flags=re.IGNORECASE
)


def iter_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under `directory` recursively, in natural order (2 before 10).

    Names that match `IGNORED_NAME_PATTERN` are skipped. Symbolic links to directories are followed
    unless they form a cycle, which the resolved `ancestors` of `directory` detect.
    """
    entries = natsorted(
        directory.iterdir(), key=lambda entry: entry.name, alg=ns.PATH | ns.IGNORECASE
    )
    for path in entries:
        if IGNORED_NAME_PATTERN.fullmatch(path.name):
            continue
        if not path.is_dir():
            yield path
            continue
        path_ancestors = (*ancestors, directory.resolve())
        if path.resolve() not in path_ancestors:
            yield from iter_files(path, path_ancestors)


def read_directory_arrays(directory: Path, options: ReadOptions) -> Iterator[StoredArray]:
    """Yield the stack of the tables ("matrices") and of the images ("images") under `directory`.

    A kind of file that is about a quarter as frequent as the other, or less, is taken to be notes
    or plots, and is not read. If `options.variable` names one stack, only that one is read.
    """
    paths = list(iter_files(directory))
    for path in paths:
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            raise InputError(
                f"{path} cannot be read: the {path.suffix.lower()} format is not supported. "
                "Save it as .xlsx or .csv, or move it out of the directory."
            )
    paths_by_name = {
        name: [path for path in paths if path.suffix.lower() in suffixes]
        for name, suffixes in SUFFIXES_BY_STACK_NAME.items()
    }
    max_file_count = max(map(len, paths_by_name.values()))
    if max_file_count == 0:
        raise InputError(f"{directory} contains no CSV, text or xlsx tables, and no images.")
    readers: dict[str, Callable[[Path], StoredArray]] = {
        "matrices": partial(_read_table_file, options=replace(options, variable=None)),
        "images": read_image,
    }
    for name, sample_paths in paths_by_name.items():
        file_count = len(sample_paths)
        is_frequent = file_count == max_file_count or 4 * file_count > max_file_count + 3
        is_requested = options.variable == name or options.variable not in SUFFIXES_BY_STACK_NAME
        if is_frequent and is_requested:
            stack = _stack_files(directory, sample_paths, readers[name], options.ragged)
            yield replace(stack, name=name)


def _read_table_file(path: Path, options: ReadOptions) -> StoredArray:
    """Return the tensor in one delimited text file or .xlsx workbook."""
    read_arrays = read_workbook_arrays if path.suffix.lower() == ".xlsx" else read_text_arrays
    return next(read_arrays(path, options))


def _stack_files(
    directory: Path,
    paths: list[Path],
    read_file: Callable[[Path], StoredArray],
    ragged: int | str | None,
) -> StoredArray:
    """Read one sample from each of `paths` with `read_file`, and stack the samples on axis 0.

    The label of a sample is its path relative to `directory`, without the suffix. `ragged` is as
    for `stack_samples`.
    """
    labels = [path.relative_to(directory).with_suffix("").as_posix() for path in paths]
    path_by_label = dict(zip(labels, paths, strict=True))
    if len(path_by_label) < len(labels):
        duplicate_label, _ = Counter(labels).most_common(1)[0]
        raise InputError(
            f"{directory} contains the sample {duplicate_label!r} in two formats. Keep one."
        )

    def read_sample(label: str) -> StoredArray:
        """Return the sample with this label, named by its path for error messages."""
        path = path_by_label[label]
        with wrap_read_errors(path):
            return replace(read_file(path), name=str(path))

    return stack_samples(labels, read_sample, ragged)

"""Text decoding for all readers: UTF-8 by default, or the encoding that the user names."""

import codecs
import gzip
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO

from polyad.errors import InputError

ErrorHandler = Literal["strict", "surrogateescape"]

# Ends the message for text that cannot be decoded.
ENCODING_ADVICE = (
    "Save it as UTF-8, or name its encoding, such as cp1252 or utf-16, with encoding= (--encoding)."
)
ESCAPED_BYTE_PATTERN = re.compile(r"[\udc80-\udcff]")  # The output range of "surrogateescape".

# These codecs decode a byte-order mark as a character, which would corrupt the first cell.
FIXED_BYTE_ORDER_CODECS = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# The marks that each codec consumes. UTF-32 is first, since its little-endian mark starts with
# that of UTF-16.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def get_codec_name(encoding: str | None) -> str:
    """Return the name of the codec for `encoding`.

    None and every alias of UTF-8 give "utf-8-sig", which skips a leading byte-order mark.

    Raises:
        InputError: If `encoding` is not the name of a Python codec.
    """
    try:
        codec_name = codecs.lookup(encoding or "utf-8").name
    except (LookupError, TypeError):
        raise InputError(
            f"Unknown encoding {encoding!r}: expected the name of a Python codec, such as "
            "'utf-8', 'cp1252' or 'utf-16'."
        ) from None
    return "utf-8-sig" if codec_name == "utf-8" else codec_name


@contextmanager
def open_text(
    path: Path, encoding: str | None = None, *, errors: ErrorHandler = "strict"
) -> Iterator[TextIO]:
    """Open a text file for reading, through gzip if its suffix is .gz.

    Args:
        path: The file.
        encoding: The name of a Python codec, or None for UTF-8. A UTF-8 byte-order mark in the file
            takes precedence.
        errors: With "surrogateescape", undecodable bytes become lone surrogates. The caller must
            then pass the text that it uses to `require_decoded`.

    Raises:
        InputError: If bytes that are read from the stream cannot be decoded, or if the file has a
            byte-order mark and `encoding` has a fixed byte order, as "utf-16-le" does.
    """
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    codec_name = get_codec_name(encoding)
    with open_file(path, "rb") as binary_stream:
        first_bytes = binary_stream.read(len(codecs.BOM_UTF32))
    if first_bytes.startswith(codecs.BOM_UTF8):
        codec_name = "utf-8-sig"
    elif codec_name in FIXED_BYTE_ORDER_CODECS:
        for expected_encoding, marks in BYTE_ORDER_MARKS.items():
            if first_bytes.startswith(marks):
                raise InputError(
                    f"{path} starts with a byte-order mark, which encoding={encoding!r} would read "
                    f'as data. Pass encoding="{expected_encoding}" '
                    f"(--encoding {expected_encoding})."
                )
    try:
        with open_file(path, "rt", encoding=codec_name, errors=errors) as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {error.encoding.upper()} text (byte {error.start}). {ENCODING_ADVICE}"
        ) from error


def read_text(path: Path, encoding: str | None = None, *, errors: ErrorHandler = "strict") -> str:
    """Return the full contents of a text file, decoded, and decompressed if its suffix is .gz."""
    with open_text(path, encoding, errors=errors) as stream:
        return stream.read()


def require_decoded(text: str, location: str) -> None:
    """Raise InputError if `text`, read with errors="surrogateescape", has undecodable bytes.

    Args:
        text: A label or a table cell.
        location: The file and line that `text` is from, for the error message.
    """
    if ESCAPED_BYTE_PATTERN.search(text):
        raw_bytes = text.encode(errors="surrogateescape")
        raise InputError(f"{location} cannot be decoded at {raw_bytes!r}. {ENCODING_ADVICE}")

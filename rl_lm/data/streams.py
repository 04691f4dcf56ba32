"""A file's bytes and text, piece by piece, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from absl import logging

from rl_lm.data import rows
from rl_lm.errors import UserError

_CHUNK_BYTES = 2**20
_NOT_DATA = {
  b"PK\x03\x04": "a zip archive or a workbook. Unpack it, or save the sheet as CSV",
  b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
  b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
  b"<!DOCTYPE html": "a web page. Download the raw file",
}
_UTF8_CHARACTER = rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
# UTF-8's accents and punctuation, or a whole word outside ASCII, as in Cyrillic or Chinese.
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x80-\xff]{4}")


@contextlib.contextmanager
def open_bytes(source: str) -> Iterator[IO[bytes]]:
  """Opens a file, unpacking gzip or Zstandard. A failure while reading is a `UserError` too."""
  packing = ""
  try:
    with Path(source).open("rb") as file:
      start = file.peek()
      for magic, kind in _NOT_DATA.items():
        if start.startswith(magic):
          raise UserError(f"{source}: this is {kind}.")
      if start.startswith(b"\x1f\x8b"):
        packing = "gzip"
        yield gzip.GzipFile(fileobj=file)  # type: ignore[misc]
      elif start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        packing = "Zstandard"
        yield pyarrow.CompressedInputStream(file, "zstd")
      else:
        yield file
  except (OSError, EOFError, zlib.error) as error:
    if packing:
      raise UserError(
        f"{source}: the {packing} data is damaged ({error}). Fetch it again."
      ) from None
    cause = getattr(error, "strerror", error)
    raise UserError(f"{source}: cannot be read ({cause}). Check its permissions.") from None


def read_text(source: str, warn: bool = True) -> Iterator[str]:
  r"""Yields a file's text in pieces that are not empty, with every line ending in `\n`."""
  newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
  with open_bytes(source) as file:
    data = file.read(_CHUNK_BYTES)
    encoding = json.detect_encoding(data)  # By a byte-order mark, or by where the zeros are.
    decoder: codecs.IncrementalDecoder = codecs.getincrementaldecoder(encoding)()
    undecided = encoding == "utf-8"
    while data:
      following = file.read(_CHUNK_BYTES)
      if undecided and not data.isascii():
        undecided = False
        if _is_windows_1252(data + following[:4]):
          decoder = codecs.getincrementaldecoder("cp1252")()
          if warn:
            logging.warning("%s is not UTF-8, so it is read as Windows-1252.", source)
      try:
        text = newlines.decode(decoder.decode(data, not following), not following)
      except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        name = encoding.upper().removesuffix("-SIG")
        raise UserError(
          f"{source}:{line}: this is not {name} text. Save the whole file as UTF-8."
        ) from None
      if text:
        yield text
      data, line = following, line + text.count("\n")


def read_lines(source: str, warn: bool = True) -> Iterator[str]:
  """Yields each line. One over the limit is cut there, for the caller to refuse."""
  unfinished = ""
  for chunk in read_text(source, warn):
    *finished, unfinished = (unfinished + chunk).split("\n")
    yield from (f"{line}\n" for line in finished)
    if len(unfinished) > rows.MAX_ROW_SIZE:
      break
  yield unfinished


def _is_windows_1252(data: bytes) -> bool:
  """Any bytes can pass for a code page, so it is believed only of what looks like Western text."""
  first = re.search(rb"[\x80-\xff].{0,3}", data, re.DOTALL)
  return bool(first and not re.match(_UTF8_CHARACTER, first[0]) and not _NOT_WESTERN.search(data))

"""Reads the rows of a tensorflow-datasets split, without TensorFlow."""

import contextlib
import importlib
import os
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_lm.data.rows import Row
from rl_lm.errors import UserError, suggest

PREFIX = "tfds:"
_TEXT_FAMILIES = (
  *("question_answering", "structured", "summarization", "text"),
  *("text_simplification", "translate", "vision_language"),
)


def read_tfds(source: str) -> list[Row]:
  """Returns the rows of `tfds:NAME/SPLIT`, downloading and preparing it first if need be."""
  name, _, split = source.removeprefix(PREFIX).rpartition("/")
  if not name or not split:
    raise UserError(f"{source}: write it as tfds:NAME/SPLIT, such as tfds:gsm8k/train.")

  import tensorflow_datasets as tfds

  # TFDS registers its builders family by family, and silently stops at the first that lacks a
  # package. Without h5py it never gets as far as gsm8k.
  for family in _TEXT_FAMILIES:
    with contextlib.suppress(ImportError):
      importlib.import_module(f"tensorflow_datasets.{family}")

  # TFDS reads the variable once, on import, which is too early for a notebook that sets it later.
  data_dir = os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
  try:
    with _without_cloud_storage():
      # Its other format that needs no TensorFlow is Parquet, whose reader ignores slices.
      records = tfds.data_source(
        name, split=split, data_dir=data_dir, builder_kwargs={"file_format": "array_record"}
      )
    fetched = records.__getitems__(range(len(records)))  # Much faster than one by one.
  except tfds.core.registered.DatasetNotFoundError:
    known = tfds.list_builders(with_community_datasets=False)
    nearest = suggest(name.partition("/")[0], known)
    hint = nearest if len(nearest) < 100 else "Check the name, and TFDS_DATA_DIR."
    raise UserError(
      f"{source}: {name!r} is neither in the TFDS catalog nor prepared in {data_dir}. {hint}"
    ) from None
  except Exception as error:  # Builders raise anything, even AssertionError for a bad slice.
    cause = textwrap.shorten(str(error) or repr(error), 500)
    raise UserError(f"{source}: {cause}\n{_fix(error, data_dir)}") from error
  return [Row(number, _plain(record)) for number, record in enumerate(fetched, start=1)]


@contextlib.contextmanager
def _without_cloud_storage() -> Iterator[None]:
  """Keeps TFDS from its bucket and its community index, which would also look for credentials."""
  from tensorflow_datasets.core import visibility
  from tensorflow_datasets.core.utils import gcs_utils

  # The default differs between releases, and there is no public switch.
  was_disabled, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
  try:
    with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
      yield
  finally:
    gcs_utils._is_gcs_disabled = was_disabled


def _fix(error: Exception, data_dir: str) -> str:
  from tensorflow_datasets.core.download import DownloadError

  if isinstance(error, ImportError) or isinstance(error.__cause__, ImportError):
    return "Install the missing package, or copy a prepared data set into TFDS_DATA_DIR."
  if "file format" in str(error).lower():
    return "Set TFDS_DATA_DIR to another folder, to have it prepared there as array_record."
  if isinstance(error, OSError | DownloadError):
    return (
      f"Check the network and {data_dir}, or set TFDS_DATA_DIR to a folder where it is prepared."
    )
  return "The form is tfds:NAME[/CONFIG]/SPLIT, where SPLIT may be a slice such as train[:100]."


def _plain(value: Any) -> Any:
  """Turns NumPy values into Python ones, and bytes into text unless they are binary data."""
  if isinstance(value, np.ndarray | np.generic):
    value = value.tolist()
  if isinstance(value, Mapping):
    return {key: _plain(item) for key, item in value.items()}
  if isinstance(value, list | tuple):
    return [_plain(item) for item in value]
  if isinstance(value, bytes):
    with contextlib.suppress(UnicodeDecodeError):
      return value.decode()
  return value

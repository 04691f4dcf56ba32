"""Reads Parquet, a few rows at a time."""

from collections.abc import Iterator
from typing import Any

from rl_lm.data import rows
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.streams import open_bytes
from rl_lm.errors import UserError


def read_parquet(source: str, recognise: Recognise) -> Iterator[Row]:
  """Yields the rows, numbered from 1."""
  import pyarrow
  import pyarrow.parquet

  with open_bytes(source) as stream:
    try:
      file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)
      _check_footer(source, file)
      done = 0
      for batch in file.iter_batches(batch_size=256, use_threads=False):
        if batch.nbytes > rows.MAX_ROW_SIZE:
          for index in range(len(batch)):
            if batch.slice(index, 1).nbytes > rows.MAX_ROW_SIZE:
              raise rows.too_large(f"{source}:{done + index + 1}")
        yield from (Row(n, fields) for n, fields in enumerate(batch.to_pylist(), done + 1))
        done += len(batch)
    except UserError:
      raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
      raise UserError(
        f"{source}: this is not a whole Parquet file ({error}). Fetch or write it again."
      ) from None


def _check_footer(source: str, file: Any) -> None:
  """Refuses what the footer already shows to be over the limits, before anything is unpacked."""
  types = [field.type for field in file.schema_arrow]
  for _ in range(rows.MAX_DEPTH):
    types = [kind.field(index).type for kind in types for index in range(kind.num_fields)]
  if types:
    raise rows.too_deep(f"{source}:1")
  first = 1
  for group in map(file.metadata.row_group, range(file.num_row_groups)):
    if group.total_byte_size > rows.MAX_ROW_SIZE * max(group.num_rows, 1):
      raise rows.too_large(f"{source}:{first}", "Shorten it and the rows after it.")
    first += group.num_rows

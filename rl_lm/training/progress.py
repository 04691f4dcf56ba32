"""Progress bars."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from absl import logging
from tqdm.auto import tqdm

from rl_lm import hosts


@contextlib.contextmanager
def progress_bar(name: str, total: int, done: int = 0, transient: bool = False) -> Iterator[Any]:
  """Gives a bar with an ETA. In a log file it is redrawn seldom, and a transient one never."""
  watched = sys.stderr.isatty() or "ipykernel" in sys.modules
  bar = tqdm(
    desc=name,
    total=total,
    initial=done,
    leave=not transient,
    delay=2 if transient else 0,
    disable=not hosts.is_first() or (transient and not watched),
    mininterval=0.2 if watched else 10,
    maxinterval=60,
    dynamic_ncols=watched,
  )

  def make_room(record: object) -> bool:
    """Or a warning would start at the end of the bar's line."""
    with contextlib.suppress(OSError):
      bar.clear()
    return True

  logging.get_absl_logger().addFilter(make_room)
  try:
    with bar:
      yield bar
  finally:
    logging.get_absl_logger().removeFilter(make_room)

"""Progress bars."""

import sys
from typing import Any

from tqdm.auto import tqdm


def progress_bar(name: str, total: int, done: int = 0, transient: bool = False) -> Any:
  """Returns a bar with an ETA. In a log file it is redrawn seldom, and a transient one never."""
  watched = sys.stderr.isatty() or "ipykernel" in sys.modules
  return tqdm(
    desc=name,
    total=total,
    initial=done,
    leave=not transient,
    delay=2 if transient else 0,
    disable=transient and not watched,
    mininterval=0.2 if watched else 10,
    maxinterval=60,
    dynamic_ncols=watched,
  )

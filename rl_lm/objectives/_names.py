"""The check for options that are chosen by name."""

from collections.abc import Collection


def check_name(option: str, name: str, names: Collection[str]) -> None:
  """Raises a ValueError that lists `names`, unless `name` is among them."""
  if name not in names:
    raise ValueError(f"Unknown {option} {name!r}. Choose from: {', '.join(names)}.")

"""The layouts of Amazon's Shopping Queries data set (ESCI; Reddy et al., arXiv 2206.06588)."""

import functools
import html
import os
import re
from collections.abc import Mapping
from typing import Any

from rl_lm.data.columns import is_blank
from rl_lm.data.files import find_files, read_file
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError

LABEL = "esci_label"
# Onto the paper's scale.
GRADES = {
  spelling: grade
  for word, grade in dict(exact="4", substitute="3", complement="2", irrelevant="1").items()
  for spelling in (word, word[0])
}
_PARTS = ("title", "brand", "color", "bullet_point", "bullets", "description")
COLUMNS = (
  *("example_id", "query_id", "small_version", "large_version", "split", "__index_level_0__"),
  *(f"product_{part}" for part in ("id", "locale", "text", *_PARTS)),
)
_TAG = re.compile(r"</?(?:b|br|p|i|u|ul|ol|li|em|strong|div|span|h\d)\b[^<>]*>", re.IGNORECASE)


def prompt(row: Mapping[str, Any], products: str, limit: int) -> str:
  """Shows the query, and the product that is in the row or else in the files `products`."""
  item = _item(row, limit)
  if not item and products:
    stamps = tuple(os.path.getmtime(file.path) for file in find_files(products).values())
    catalogue, key = _catalogue(products, stamps, limit), str(row.get("product_id"))
    by_locale = catalogue.get(key, {})
    locale = row.get("product_locale")
    item = by_locale.get(locale) or by_locale.get(None) or ""
    if not locale and len(by_locale) == 1:
      (item,) = by_locale.values()
  elif not item and not any(f"product_{part}" in row for part in ("text", *_PARTS)):
    raise UserError(
      "it has a query, but no product_text or product_title. Name the file of products in "
      "graded_rows.products, or the prompt's columns in data.prompt_field."
    )
  if not item or is_blank(row["query"]):
    raise OddRow("no query, or no text for their product")
  return f"Query: {row['query']}\nItem: {item}"


def _item(row: Mapping[str, Any], limit: int) -> str:
  parts = [row.get("product_text")]
  if is_blank(parts[0]):
    parts = [row.get(f"product_{part}") for part in _PARTS]
  text = " ".join(str(part) for part in parts if not is_blank(part))
  return " ".join(html.unescape(_TAG.sub(" ", text)).split())[: limit or None].rstrip()


@functools.lru_cache(maxsize=1)  # A run reads up to four sets, and the products may be millions.
def _catalogue(
  source: str, stamps: tuple[float, ...], limit: int
) -> dict[str, dict[str | None, str]]:
  """Returns each product's text, by id and locale."""
  found: dict[str, dict[str | None, str]] = {}
  for file in find_files(source).values():
    for row in read_file(file.path, lambda names: int(bool({"product_id", "id"} & set(names)))):
      own = row.fields.get("fields", row.fields)  # A Vespa feed has them one level down.
      product = {f"product_{name.removeprefix('product_')}": x for name, x in own.items()}
      if is_blank(product.get("product_id")):
        raise UserError(f"{file.path}:{row.place}: this product has no product_id or id. Add it.")
      locale = product.get("product_locale") or None
      found.setdefault(str(product["product_id"]), {})[locale] = _item(product, limit)
  return found

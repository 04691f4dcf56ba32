"""What a user is told when an extra is missing."""

import re
import sys
from pathlib import Path

import pytest

from rl_lm.errors import UserError
from rl_lm.extras import library

ROOT = Path(__file__).parent.parent


def texts(*patterns):
  return {path: path.read_text() for pattern in patterns for path in ROOT.glob(pattern)}


def test_a_missing_library_names_its_extra_and_both_sources(monkeypatch):
  assert library("os.path", "media") is sys.modules["os.path"]
  monkeypatch.setitem(sys.modules, "av", None)
  with pytest.raises(UserError, match="Cannot import av") as raised:
    library("av", "media")
  assert "'.[media]'" in str(raised.value) and "'rl_lm[media] @ git+" in str(raised.value)


def test_nothing_says_to_ask_an_index_for_the_name():
  found = texts("rl_lm/**/*.py", "benchmarks/**/*.py", "configs/*.py", "docs/*.md", "*.md")
  by_name = re.compile(r"rl[_-]lm\[[^]]+\](?! @ )|pip install ['\"]?rl[_-]lm(?!\[)")
  assert not [path for path, text in found.items() if by_name.search(text)]


def test_every_extra_that_is_named_exists():
  naming = re.compile(r'\b(?:library\([^,()]+, |raise missing\(\s*)"(\w+)"')
  sources = texts("rl_lm/**/*.py", "benchmarks/**/*.py").values()
  named = {extra for text in sources for extra in naming.findall(text)}
  declared = re.findall(r'"(\w+)": \[', (ROOT / "setup.py").read_text())
  assert {"media", "plan"} <= named <= set(declared)

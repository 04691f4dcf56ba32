"""The keys, values and settings that docs/migrating.md names exist, on our side and on TRL's."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

from rl_lm import objectives
from rl_lm.commands import names
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.config import flatten, load_config, shipped_configs
from tests.helpers import oracle

PAGE = Path(__file__).parents[2] / "docs/migrating.md"


def quoted(heading):
  """Returns what stands in backticks in each cell of the tables' columns with this heading."""
  cells = []
  for table in re.findall(r"(?:^\|.*\n)+", PAGE.read_text(), re.MULTILINE):
    head, _, *rows = ([cell.strip() for cell in row.split("|")] for row in table.splitlines())
    cells += [row[head.index(heading)] for row in rows if heading in head]
  return [re.findall("`(.*?)`", cell) for cell in cells]


def our_settings():
  """Yields (key, value). `.b` after `a.x` stands for `a.b`."""
  for cell in quoted("Ours"):
    for setting in cell:
      key, _, value = setting.partition("=")
      yield cell[0].rpartition(".")[0] + key if key.startswith(".") else key, value


@pytest.fixture(scope="module")
def config():
  return load_config("grpo")


@pytest.mark.parametrize("key, value", list(our_settings()))
def test_our_settings(key, value, config):
  section, _, option = key.partition(".")
  seams = {name: seam for seam, known in BUILT_IN.items() for name in known}
  values = BUILT_IN | {
    "--config": shipped_configs(),
    "objective.kl_estimator": objectives.KL_ESTIMATORS,
    "objective.ratio_to": ("old", "sampler"),
  }
  if section in seams:
    assert option in inspect.signature(names.find(seams[section], section)).parameters
  else:
    assert key == "--config" or key in dict(flatten(config))
  assert not value or ".py:" in value or value in values[key]


def test_trls_settings():
  trl = oracle("trl")
  configs = trl.GRPOConfig, trl.RLOOConfig, trl.DPOConfig, oracle("peft").LoraConfig
  known = {field.name for config in configs for field in dataclasses.fields(config)}
  known |= {*inspect.signature(trl.GRPOTrainer).parameters, *dir(trl)}
  named = {text.partition("=")[0] for cell in quoted("TRL") for text in cell if text[0] != '"'}
  assert len(named) > 30 and named <= known

"""`--mode=report`: one HTML page about one run or several, which needs no network."""

import base64
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

import jinja2

from rl_lm.checkpoints import bucket
from rl_lm.checkpoints.files import write_bytes
from rl_lm.checkpoints.sharing import by_first
from rl_lm.errors import UserError
from rl_lm.evaluation.report import curves, results, settings
from rl_lm.evaluation.report.runs import Arm, read_arms
from rl_lm.evaluation.report.samples import choose_samples

# Marks a page as ours to replace.
_HEAD = '<!doctype html><meta charset="utf-8"><meta name="generator" content="rl_lm">'
_COLORS = "#2f6fde #e8710a #1a9e77 #d6336c #8250df #0aa5c2 #b8960c #9c5b3c #6b8e23 #c451c4"


@by_first
def write_report(
  workdir: str | Path, runs: Sequence[str | Path] | Mapping[str, str | Path] = ()
) -> Path:
  """Writes `workdir/report.html` from whichever logs exist, and returns its path.

  Args:
    workdir: Without `runs`, the run, the sweep or the folder of those to describe.
    runs: Folders of runs or sweeps to compare, as a list or by label.
  """
  workdir = bucket.as_path(workdir)
  path = workdir / "report.html"
  arms = read_arms(runs or {"": workdir})
  if path.exists() and not path.read_bytes().startswith(_HEAD.encode()):
    raise UserError(f"The report would overwrite {path}, which is not rl_lm's. Move it.")
  title = workdir.name if bucket.holds(workdir) else workdir.resolve().name
  write_bytes(path, (_HEAD + _page(title, arms)).encode(errors="replace"))
  return path


def _page(title: str, arms: Sequence[Arm]) -> str:
  """All text passes through the template's escaping, and the policy allows only our own code."""
  style, script = _source("page.css"), _source("page.js")
  style += "".join(f".a{number}{{--arm:{_color(number)}}}" for number in range(len(arms)))
  samples = json.dumps(choose_samples(arms), ensure_ascii=False, separators=(",", ":"))
  return _template().render(
    title=title,
    arms=arms,
    style=style,
    script=script,
    style_hash=_hash(style),
    script_hash=_hash(script),
    facts=settings.facts(arms),
    cautions=settings.cautions(arms),
    differences=settings.differences(arms),
    shared=settings.shared(arms),
    figures=results.study_figures(arms),
    verdict=results.verdict(arms),
    sets=results.by_set(arms),
    curves=curves.metric_charts(arms),
    spectra=curves.spectrum_charts(arms),
    samples=samples.replace("<", "\\u003c"),  # Or a sample could end its element.
  )


@functools.cache
def _template() -> jinja2.Template:
  environment = jinja2.Environment(
    autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
  )
  return environment.from_string(_source("page.html"))


def _source(name: str) -> str:
  return resources.files(__name__).joinpath(name).read_text("utf-8")


def _color(number: int) -> str:
  colors = _COLORS.split()
  return colors[number] if number < len(colors) else f"hsl({number * 137.5 % 360:.0f} 55% 50%)"


def _hash(code: str) -> str:
  return "sha256-" + base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()

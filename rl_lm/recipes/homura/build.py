"""Builds lines with budgets of syllables, as in Sand-Glass, from parallel text or SRT subtitles.

python -m rl_lm.recipes.homura.build film.zh.srt film.en.srt --languages zh en --out lines.jsonl
"""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_lm.checkpoints.files import write_bytes
from rl_lm.data.streams import read_lines
from rl_lm.errors import RunError, UserError
from rl_lm.recipes.homura.budgets import BAND, Budget, budget_of, checked_band
from rl_lm.recipes.homura.subtitles import Cue, aligned, read_srt
from rl_lm.recipes.homura.syllables import HAN, LANGUAGES, Counter, counter_named


def build(
  source: str,
  reference: str = "",
  *,
  languages: Sequence[str],
  band: Sequence[float] = BAND,
  mean_length: float = 0.0,
  relative: bool = False,
  rate: float = 0.0,
  context: int | None = None,
  counter: str = "spoken",
) -> tuple[list[dict[str, Any]], dict[str, float]]:
  """Returns a row for each line that is spoken, and figures about them. `main` has the options."""
  base, count = checked_band("--band", band), counter_named("--counter", counter)
  (source_language, target_language), timed = languages, _is_srt(source)
  for name, x in {"mean_length": mean_length, "rate": rate, "context": context or 0}.items():
    if not 0 <= x < math.inf:
      raise UserError(f"--{name} is {x}, but must be 0 or more.")
  if rate and (relative or not timed):
    raise UserError("--rate needs the times of an SRT file, and takes the place of --relative.")
  count("a", target_language)
  cues, report = _spoken_cues(source, reference, languages, count)
  sizes = [count(cue.text, source_language) for cue in cues]
  known = {i: n for i, cue in enumerate(cues) if (n := count(cue.reference, target_language))}
  if relative and not known:
    raise UserError("--relative needs references. Name their file after the source's.")
  expansion = sum(known.values()) / sum(sizes[i] for i in known) if known else 1.0
  mean_length = mean_length or round(statistics.fmean(len(cue.text) for cue in cues))
  reach = 2 * timed if context is None else context

  def budget(cue: Cue, size: int) -> Budget:
    room = rate * (cue.end - cue.start) if rate else size * (expansion if relative else 1)
    return budget_of(room, len(cue.text), mean_length, base)

  budgets = list(map(budget, cues, sizes))
  rows = [
    {
      "source": cue.text,
      "reference": cue.reference,
      "source_language": source_language,
      "target_language": target_language,
      "preceding": [other.text for other in cues[max(0, place - reach) : place]],
      "following": [other.text for other in cues[place + 1 : place + 1 + reach]],
      **({"start_time": cue.start, "end_time": cue.end} if timed else {}),
      "mean_length": mean_length,
      "min_syllables": budgets[place].low,
      "max_syllables": budgets[place].high,
    }
    for place, cue in enumerate(cues)
  ]
  report = {"rows": len(rows), **report, "mean length": mean_length, "references": len(known)}
  if known:
    report["references' syllables over the sources'"] = expansion
    fitting = (n in budgets[place].whole_numbers for place, n in known.items())
    report["references within budget"] = statistics.fmean(fitting)
  if timed:
    report["source's syllables a second"] = sum(sizes) / sum(cue.end - cue.start for cue in cues)
  return rows, report


def _is_srt(path: str) -> bool:
  return ".srt" in Path(path.lower()).suffixes


def _spoken_cues(
  source: str, reference: str, languages: Sequence[str], count: Counter
) -> tuple[list[Cue], dict[str, float]]:
  """Returns those that have syllables, and how many of each file were left out."""
  if reference and _is_srt(source) != _is_srt(reference):
    raise UserError(f"Only one of {source} and {reference} is an SRT file. Give two of a kind.")
  found = _read(source, languages[0])
  others = _read(reference, languages[1]) if reference else []
  if reference and not _is_srt(source):
    if len(found) != len(others):
      raise UserError(
        f"{source} has {len(found)} lines and {reference} has {len(others)}, so they do not pair "
        "up. Give files with a translation on each line."
      )
    found = [cue._replace(reference=other.text) for cue, other in zip(found, others, strict=True)]
  cues = [cue for cue in found if count(cue.text, languages[0])]
  if not cues:
    raise UserError(f"{source} has nothing to say aloud.")
  left_out: dict[str, float] = {"sources left out, with no speech": len(found) - len(cues)}
  if reference and _is_srt(source):
    cues, unmatched = aligned(cues, [cue for cue in others if count(cue.text, languages[1])])
    left_out["references left out, with no source at their time"] = unmatched
  return cues, left_out


def _read(path: str, language: str) -> list[Cue]:
  if not Path(path).is_file():
    raise UserError(f"{path}: no such file.")
  if Path(path).suffix.lower() in (".vtt", ".ass", ".ssa", ".json", ".jsonl", ".csv", ".tsv"):
    raise UserError(f"{path} is neither SRT nor plain text. Convert it, or train on a table as is.")
  cues = read_srt(path) if _is_srt(path) else [Cue(line.strip()) for line in read_lines(path)]
  while cues and not _is_srt(path) and not cues[-1].text:
    cues.pop()
  spoken, chinese = sum(bool(c.text) for c in cues), sum(bool(HAN.search(c.text)) for c in cues)
  if spoken and language in LANGUAGES and (2 * chinese > spoken) != (language == "zh"):
    raise UserError(f"{path} does not look like {language!r}. Check the order of --languages.")
  return cues


def main(arguments: Sequence[str]) -> int:
  """Runs a command line, and returns the exit status."""
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  add = parser.add_argument
  add("source", help="An SRT file, or text with a sentence on each line.")
  add("reference", nargs="?", default="", help="Its translation, in the same form.")
  add("--languages", nargs=2, required=True, metavar=("SOURCE", "TARGET"), help="en, de, es or zh.")
  add("--out", type=Path, required=True, help="A new .jsonl file.")
  add("--band", nargs=2, type=float, default=BAND, metavar=("LOW", "HIGH"), help="The ratios.")
  add("--mean_length", type=float, default=0.0, help="Characters. By default, the source's mean.")
  add("--relative", action="store_true", help="Scale the band by the references' mean expansion.")
  add("--rate", type=float, default=0.0, help="Budget by time: the target's syllables a second.")
  add("--context", type=int, help="Lines on each side. By default, 2 for SRT and else none.")
  add("--counter", default="spoken", help="spoken, pyphen or file.py:function.")
  options = vars(parser.parse_args(arguments))
  out = options.pop("out")
  try:
    if out.exists() or out.suffix != ".jsonl":
      raise UserError(f"--out is {out}, but must be a .jsonl file that does not exist yet.")
    rows, report = build(**options)
    write_bytes(out, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
  except (UserError, RunError) as error:
    print(f"error: {error}", file=sys.stderr)
    return 2 if isinstance(error, UserError) else 1
  for name, value in report.items():
    print(f"{name}: {round(value, 3)}")
  return 0


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))

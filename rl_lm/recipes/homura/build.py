"""Builds lines with budgets of syllables, as in Sand-Glass, from parallel text or SRT subtitles.

python -m rl_lm.recipes.homura.build film.zh.srt film.en.srt --languages zh en --out lines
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
from rl_lm.data.splits import SPLITS, split_of
from rl_lm.data.streams import read_lines
from rl_lm.errors import RunError, UserError
from rl_lm.recipes.homura.budgets import BAND, budget_of, checked_band, length_reward
from rl_lm.recipes.homura.languages import is_another_language
from rl_lm.recipes.homura.subtitles import Cue, aligned, read_srt
from rl_lm.recipes.homura.syllables import HAN, LANGUAGES, Counter, counter_named

_BLOCK_LINES = 20
_SPLIT_OF_BLOCK = [SPLITS[int(place)] for place in "0200102000"]
_TOO_LONG = "references too long for any length reward"
_TOO_SHORT = "references under their budget"
_ADVICE = {
  _TOO_LONG: "A model that writes like them gets no signal. Try --relative, or train with "
  "homura.sharpness=10 and homura.distance=nearer.",
  _TOO_SHORT: "The reward would ask for padding. Try --relative, or a lower --band.",
}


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

  scale = expansion if relative else 1
  bases = [rate * (c.end - c.start) or scale * size for c, size in zip(cues, sizes, strict=True)]
  budgets = [budget_of(x, len(c.text), mean_length, base) for c, x in zip(cues, bases, strict=True)]
  splits = _splits(cues, in_blocks=bool(reach))

  def beside(place: int, others: range) -> list[str]:
    return [cues[i].text for i in others if 0 <= i < len(cues) and splits[i] == splits[place]]

  rows = [
    {
      "source": cue.text,
      "reference": cue.reference,
      "source_language": source_language,
      "target_language": target_language,
      "preceding": beside(place, range(place - reach, place)),
      "following": beside(place, range(place + 1, place + 1 + reach)),
      **({"start_time": cue.start, "end_time": cue.end} if timed else {}),
      "split": splits[place],
      "mean_length": mean_length,
      "budget_counter": counter,
      "budget_band": base,
      "budget_basis": bases[place],
      "min_syllables": budgets[place].low,
      "max_syllables": budgets[place].high,
    }
    for place, cue in enumerate(cues)
  ]
  report = {"rows": len(rows), **report, "mean length": mean_length, "references": len(known)}
  if known:
    report["references' syllables over the sources'"] = expansion
    held = [(n, sizes[place], budgets[place]) for place, n in known.items()]
    report["references within budget"] = statistics.fmean(n in b.whole_numbers for n, _, b in held)
    report[_TOO_SHORT] = statistics.fmean(n < b.whole_numbers[0] for n, _, b in held)
    report[_TOO_LONG] = statistics.fmean(
      n > b.high and length_reward(n, size, b, 100, farther=True) < 1e-3 for n, size, b in held
    )
  if timed:
    report["source's syllables a second"] = sum(sizes) / sum(cue.end - cue.start for cue in cues)
  return rows, report


def _splits(cues: Sequence[Cue], in_blocks: bool) -> list[str]:
  """No budget moves a line. Blocks keep context together, and a line that recurs has one split."""
  found: dict[str, str] = {}
  for place, cue in enumerate(cues):
    block = _SPLIT_OF_BLOCK[place // _BLOCK_LINES % len(_SPLIT_OF_BLOCK)]
    found.setdefault(cue.text, block if in_blocks else split_of(cue.text))
  return [found[cue.text] for cue in cues]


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
    spoken = len(cues)
    cues, unmatched = aligned(cues, [cue for cue in others if count(cue.text, languages[1])])
    left_out["references left out, as no source fits their time"] = unmatched
    left_out["sources joined to the one before"] = spoken - len(cues)
  return cues, left_out


def _read(path: str, language: str) -> list[Cue]:
  if not Path(path).is_file():
    raise UserError(f"{path}: no such file.")
  if Path(path).suffix.lower() in (".vtt", ".ass", ".ssa", ".json", ".jsonl", ".csv", ".tsv"):
    raise UserError(f"{path} is neither SRT nor plain text. Convert it, or train on a table as is.")
  if _is_srt(path):
    cues = read_srt(path, language)
  else:
    cues = [Cue(line.strip()) for line in read_lines(path)]
  while cues and not _is_srt(path) and not cues[-1].text:
    cues.pop()
  texts = [cue.text for cue in cues if cue.text][:200]
  is_chinese = 2 * sum(bool(HAN.search(text)) for text in texts) > len(texts)
  wrong_script = bool(texts) and language in LANGUAGES and is_chinese != (language == "zh")
  if wrong_script or is_another_language(" ".join(texts), language):
    raise UserError(f"{path} does not look like {language!r}. Check the order of --languages.")
  return cues


def write_splits(rows: Sequence[dict[str, Any]], folder: Path) -> None:
  """Writes `train.jsonl`, `validation.jsonl` and `test.jsonl`, but none that would be empty."""
  for split in SPLITS:
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows if row["split"] == split]
    if lines:
      write_bytes(folder / f"{split}.jsonl", "".join(lines).encode())


def main(arguments: Sequence[str]) -> int:
  """Runs a command line, and returns the exit status."""
  parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
  add = parser.add_argument
  add("source", help="An SRT file, or text with a sentence on each line.")
  add("reference", nargs="?", default="", help="Its translation, in the same form.")
  add("--languages", nargs=2, required=True, metavar=("SOURCE", "TARGET"), help="en, de, es or zh.")
  add("--out", type=Path, required=True, help="A new folder, for a .jsonl file of each split.")
  add("--band", nargs=2, type=float, default=BAND, metavar=("LOW", "HIGH"), help="The ratios.")
  add("--mean_length", type=float, default=0.0, help="Characters. By default, the source's mean.")
  add("--relative", action="store_true", help="Scale the band by the references' mean expansion.")
  add("--rate", type=float, default=0.0, help="Budget by time: the target's syllables a second.")
  add("--context", type=int, help="Lines on each side. By default, 2 for SRT and else none.")
  add("--counter", default="spoken", help="spoken, pyphen or file.py:function.")
  options = vars(parser.parse_args(arguments))
  out = options.pop("out")
  try:
    if out.exists():
      raise UserError(f"--out is {out}, but must be a folder that does not exist yet.")
    rows, report = build(**options)
    write_splits(rows, out)
  except (UserError, RunError) as error:
    print(f"error: {error}", file=sys.stderr)
    return 2 if isinstance(error, UserError) else 1
  for name, value in report.items():
    print(f"{name}: {round(value, 3)}")
    if name in _ADVICE and value > 1 / 3:
      print(f"warning: {value:.0%} are {name}. {_ADVICE[name]}", file=sys.stderr)
  for split in sorted(set(SPLITS) - {row["split"] for row in rows}):
    print(f"warning: too few lines, so there is no {split}.jsonl.", file=sys.stderr)
  return 0


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))

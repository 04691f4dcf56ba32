"""Chooses the samples for the page's browser, within a budget of characters."""

import collections
import io
import itertools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from rl_lm.evaluation.report.runs import Arm, RunLogs, evenly, number, records, section

Sample: TypeAlias = dict[str, Any]

# Characters of samples: for all runs together, and for one at most.
_BUDGET, _RUN_BUDGET = 1_200_000, 600_000
_LONGEST_TEXT, _MOST_MESSAGES, _MOST_OF_A_GROUP = 4000, 12, 4
_WINDOWS = 12
_READ_FOR_EACH_KEPT = 16


def choose_samples(arms: Sequence[Arm]) -> list[dict[str, Any]]:
  """Returns each run's label, arm and samples. Half of its budget goes to its evaluations."""
  runs = [(place, run) for place, arm in enumerate(arms) for run in arm.runs]
  budget, chosen = min(_BUDGET // max(len(runs), 1), _RUN_BUDGET), []
  for place, run in runs:
    saved = _latest_evaluations(run)
    samples = [s for found in saved for s in _evaluation(*found, budget // 2 // len(saved))]
    samples += _training(run.folder / "samples.jsonl", budget // 2)
    if samples:
      chosen.append({"label": run.label, "arm": place, "samples": _without_repeats(samples)})
  return chosen


def _without_repeats(samples: Sequence[Sample]) -> list[Sample]:
  """A confident policy gives the same response again and again. It is shown once, with a count."""
  counts = collections.Counter(map(json.dumps, samples))
  return [json.loads(text) | ({"times": n} if n > 1 else {}) for text, n in counts.items()]


def _latest_evaluations(run: RunLogs) -> list[tuple[Path, str, int | None]]:
  found: list[tuple[Path, str, int | None]] = []
  for kind in ("test", "validation", "eval"):
    if saved := run.saved.get(kind):
      numbers = sorted({min(saved), max(saved)}) if kind == "test" else [max(saved)]
      found += [(saved[n], kind, None if kind == "eval" else n) for n in numbers]
  return found


def _evaluation(path: Path, kind: str, step: int | None, budget: int) -> Iterator[Sample]:
  """Takes prompts in the order of a hash, so that all steps and runs show the same ones."""
  sets = section(_read_start(path, max(budget * _READ_FOR_EACH_KEPT, 2**20)), "samples")
  for name, groups in sets.items():
    source = kind if len(sets) == 1 or name == kind else f"{kind}: {name}"
    left = budget // len(sets)
    for group in sorted(filter(None, groups), key=_hash_of_example):
      for record in group[:_MOST_OF_A_GROUP]:
        if left > 0:
          yield (sample := _sample(record | {"step": step}, source))
          left -= _size(sample)


def _hash_of_example(group: Sequence[Mapping[str, Any]]) -> int:
  return zlib.crc32(ascii(group[0].get("example")).encode())


def _read_start(path: Path, most: int) -> Any:
  """Of a larger file, reads the groups that end within `most` bytes. Their indent shows where."""
  with path.open("rb") as file:
    text = file.read(most)
  if len(text) == most:
    text = text.rpartition(b"\n      ]")[0] + b"]]}}"
  return next(records([text]), {})


def _training(path: Path, budget: int) -> list[Sample]:
  """Reads windows from the start of the file to its end, however long it is."""
  if not path.exists():
    return []
  with path.open("rb") as file:
    typical = sum(len(file.readline()) for _ in range(4)) / 4
    count = int(np.clip(budget // (4 * min(typical, _LONGEST_TEXT) + 1), 2, _WINDOWS))
    span = int(budget / count * max(1, typical / _LONGEST_TEXT)) + 1  # Long lines will be cut.
    size = file.seek(0, io.SEEK_END)
    ends = [size] if size <= span * count else np.linspace(span, size, count).astype(int).tolist()
    lines = [
      line
      for floor, end in itertools.pairwise([0, *ends])
      for line in _lines_before(file, end, span if len(ends) > 1 else size, floor)
    ]
  samples = [_sample(record, "training") for record in records(lines)]
  return list(evenly(samples, max(2, len(samples) * budget // (sum(map(_size, samples)) or 1))))


def _lines_before(file: IO[bytes], end: int, span: int, floor: int) -> list[bytes]:
  """Returns the whole lines in the last `span` bytes, or in more of them if that gives none."""
  while True:
    start = file.seek(max(end - span, floor))
    lines = file.read(end - start).split(b"\n")[bool(start) : -1]
    if lines or start == floor:
      return lines
    span *= 2


def _sample(record: Mapping[str, Any], source: str) -> Sample:
  reward, prompt = number(record.get("reward")), record.get("prompt")
  messages = prompt if isinstance(prompt, list) else [{"role": "prompt", "content": prompt}]
  if isinstance(said := record.get("messages"), list):  # The last is the completion, if graded.
    messages = messages + (said[:-1] if record.get("completion") else said)
  turns = [_turn(message) for message in messages]
  if isinstance(media := record.get("media"), list):
    turns.insert(0, ["media", _text("\n".join(map(str, media)))])
  if (extra := len(turns) - _MOST_MESSAGES) > 0:
    turns[1 : 1 + extra] = [["…", f"[{extra} messages left out]"]]
  sample = {
    "source": source,
    "step": number(record.get("step")),
    "example": _text(record.get("example")),
    "turns": [*turns, ["completion", _text(record.get("completion"))]],
    "answer": _text(record.get("answer")),
    "reward": reward,
    "parts": {_text(name): number(x) for name, x in section(record, "parts").items()},
    "outcome": _text(record.get("outcome") or ("failed" if reward is None else "")),
    "truncated": bool(record.get("truncated")) or None,
    "error": _text(record.get("error")),
  }
  return {key: value for key, value in sample.items() if value not in (None, "", {})}


def _turn(message: Any) -> list[str]:
  """Returns a role and a text. Content may be in parts, and may come with tool calls."""
  if not isinstance(message, dict):
    return ["prompt", _text(message)]
  content = message.get("content")
  parts = content if isinstance(content, list) else [content]
  parts = [section(part).get("text", part) for part in parts]
  others = {key: value for key, value in message.items() if key not in ("role", "content")}
  texts = (_text(part) for part in (*parts, others or None))
  return [_text(message.get("role")), _text("\n".join(filter(None, texts)))]


def _text(value: Any) -> str:
  """Cuts the middle out of a long text, as the answer is at its end."""
  if value is None:
    return ""
  text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
  if len(text) <= _LONGEST_TEXT:
    return text
  kept = _LONGEST_TEXT // 2 - 30
  return f"{text[:kept]}\n[{len(text) - 2 * kept:,} characters left out]\n{text[-kept:]}"


def _size(sample: Sample) -> int:
  return len(str(sample))

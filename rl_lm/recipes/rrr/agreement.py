"""Checks a judge against stories whose stages are known."""

import collections
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rl_lm.data import read_examples
from rl_lm.errors import UserError
from rl_lm.recipes.rrr.judge import Finding, Story, StoryJudge
from rl_lm.recipes.rrr.rows import unpacked
from rl_lm.recipes.rrr.sentences import sentences_of
from rl_lm.recipes.rrr.stages import NAMES, label_of, narrativity


class Labelled(NamedTuple):
  """A story, and the letter of each sentence's stage."""

  story: Story
  labels: str


def cohens_kappa(pairs: Sequence[tuple[Hashable, Hashable]]) -> float | None:
  """Returns (agreement - chance) / (1 - chance), or None if there is only one label in all."""
  first, second = (collections.Counter(pair[side] for pair in pairs) for side in (0, 1))
  if len(first | second) < 2:
    return None
  chance = sum(first[label] * second[label] for label in first) / len(pairs) ** 2
  return (statistics.fmean(a == b for a, b in pairs) - chance) / (1 - chance)


def agreement(judge: StoryJudge, gold: Sequence[Labelled]) -> dict[str, float | None]:
  """Compares the labels of sentences, if the judge gives any, and the rounded narrativity."""
  found = judge.narrativity([story for story, _ in gold])
  read = [(g.labels, f) for g, f in zip(gold, found, strict=True) if isinstance(f, Finding)]
  if not read and not isinstance(found[0], Finding):
    raise UserError(f"The judge failed on every story of rrr.labelled. {found[0].cause}")
  stages = [pair for labels, f in read if f.labels for pair in zip(labels, f.labels, strict=True)]
  scores = [(narrativity(labels), round(f.scores["narrativity"])) for labels, f in read]
  return {
    "stories": len(gold),
    "failed": len(gold) - len(read),
    "stage_agreement": statistics.fmean(a == b for a, b in stages) if stages else None,
    "stage_kappa": cohens_kappa(stages),
    "narrativity_agreement": statistics.fmean(a == b for a, b in scores),
    "narrativity_kappa": cohens_kappa(scores),
  }


def read_labelled(source: str) -> list[Labelled]:
  """Reads rows with a `story`, as text or a list of sentences, and a label for each in `stages`."""
  examples = read_examples(source, row_function=_LabelledRow(), require_answer=False)
  return [Labelled(tuple(e.fields["story"]), e.fields["stages"]) for e in examples]


class _LabelledRow:
  def recognise(self, names: Iterable[str]) -> int:
    return len({"story", "stages"}.intersection(names))

  def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
    story, stages = (unpacked(row.get(name), name) for name in ("story", "stages"))
    story = sentences_of(story) if isinstance(story, str) else story
    if not (story and isinstance(story, list) and all(isinstance(s, str) for s in story)):
      raise UserError("a row of rrr.labelled needs a `story`, as text or a list of sentences.")
    if isinstance(stages, str):
      stages = stages.split(",") if "," in stages else list(stages.replace(" ", ""))
    labels = [label_of(str(stage)) for stage in stages] if isinstance(stages, list) else []
    if len(labels) != len(story) or None in labels:
      raise UserError(
        f"`stages` is {row.get('stages')!r:.80}, but must give each of the {len(story)} sentences "
        f"one of {', '.join(f'{label} ({name})' for label, name in NAMES.items())}."
      )
    sentences = [" ".join(sentence.split()) for sentence in story]
    return {"prompt": "story", "story": sentences, "stages": "".join(filter(None, labels))}

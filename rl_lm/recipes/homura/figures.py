"""What an evaluation reports of length and meaning."""

import collections
import statistics
from collections.abc import Sequence

from rl_lm.extras import library
from rl_lm.recipes.homura.responses import translation_of
from rl_lm.recipes.homura.rows import Line
from rl_lm.rollout.seams import Handle
from rl_lm.types import Group


def length_and_meaning(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns means of the reward's parts. A response with no translation fails the first two."""
  parts = [episode.score.parts for group in groups for episode in group]
  means = {}
  for name in ("in_band", "adequate", "ratio", "cosine", "translated"):
    known = [found[name] for found in parts if name in found]
    means[name] = statistics.fmean(known) if known else None
  return means


class ReferenceScores:
  """sacreBLEU's corpus BLEU and chrF, over the rows that have a reference.

  Each target language is a corpus, as Chinese needs its own tokenizer. Their scores are averaged.
  """

  def __init__(self) -> None:
    self._sacrebleu = library("sacrebleu", "homura")

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
    corpora = collections.defaultdict(list)
    for episode in (episode for group in groups for episode in group):
      if (line := Line.of(episode.example)).reference:
        corpora[line.target_language].append((translation_of(episode), line.reference))
    scores: dict[str, list[float]] = {"bleu": [], "chrf": []}
    for language, pairs in corpora.items():
      written, references = zip(*pairs, strict=True)
      bleu = self._sacrebleu.BLEU(tokenize="zh" if language == "zh" else "13a")
      for name, metric in (("bleu", bleu), ("chrf", self._sacrebleu.CHRF())):
        scores[name].append(metric.corpus_score(written, [references]).score)
    return {name: statistics.fmean(found) if found else None for name, found in scores.items()}

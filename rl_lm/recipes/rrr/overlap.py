"""The figures `reference_overlap`: how near the responses stay to the reference endings."""

import statistics
from collections.abc import Sequence

from rl_lm.extras import library
from rl_lm.recipes.rrr.sentences import ending_of, words_of
from rl_lm.rollout.seams import Handle
from rl_lm.types import Group


class ReferenceOverlap:
  """Corpus BLEU-4, and the mean ROUGE-L F1 with each best reference. Both are from 0 to 1."""

  def __init__(self) -> None:
    self._bleu = library("sacrebleu", "rrr").BLEU()
    self._lcs_f1 = library("rapidfuzz.distance", "rrr").Indel.normalized_similarity

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
    episodes = [e for group in groups for e in group if e.example.fields.get("references")]
    if not episodes:
      return {"bleu_4": None, "rouge_l": None}
    texts = [" ".join(ending_of(episode.text).split()) for episode in episodes]
    references = [episode.example.fields["references"] for episode in episodes]
    most = max(map(len, references))
    columns = [[own[i] if i < len(own) else None for own in references] for i in range(most)]
    best = (
      max(self._lcs_f1(words_of(text), words_of(reference)) for reference in own)
      for text, own in zip(texts, references, strict=True)
    )
    bleu = self._bleu.corpus_score(texts, columns).score / 100
    return {"bleu_4": bleu, "rouge_l": statistics.fmean(best)}

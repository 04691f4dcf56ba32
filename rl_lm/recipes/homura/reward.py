"""Homura's reward: R = (R_len + R_bt + R_q) / 3 - 0.5 * (1 - lang), or -1 with no translation."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError, choose
from rl_lm.options import check_at_least
from rl_lm.recipes.homura.budgets import length_reward
from rl_lm.recipes.homura.languages import is_another_language, is_translated
from rl_lm.recipes.homura.meaning import Meaning, MeaningMeter
from rl_lm.recipes.homura.responses import translation_of
from rl_lm.recipes.homura.rows import SECTION, Line
from rl_lm.recipes.homura.syllables import counter_named
from rl_lm.recipes.teachers import is_set, teacher_in
from rl_lm.rewards.judges import Failure, Judge
from rl_lm.rollout.embedders import Embedder
from rl_lm.types import Example, Group, Outcome, Score

EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MALFORMED = Score(-1.0, {"in_band": 0.0, "adequate": 0.0}, Outcome.MALFORMED)


class HomuraReward:
  """Grades a translation as correct if it is within its budget, adequate and in the language.

  Args:
    config: Has the sections `judge`, `back_translator` and `timed_lines`.
    sharpness: How fast R_len falls outside the band.
    distance: From which end of the band it falls: `farther` or `nearer`.
    compare: What is embedded beside the source: the `back_translation` or the `translation`.
    embedder: An encoder or your own function.
    cosine_cap: The cosine at which R_bt is 1. With no judge, it also makes a line adequate.
    length_weight: That of R_len. The three are divided by their sum.
    similarity_weight: That of R_bt.
    adequacy_weight: That of R_q.
    language_penalty: The cost of not being in the target language.
    back_translation_tokens: The longest back-translation.
  """

  def __init__(
    self,
    *,
    config: ConfigDict,
    sharpness: float = 100.0,
    distance: str = "farther",
    compare: str = "back_translation",
    embedder: str = EMBEDDER,
    cosine_cap: float = 0.8,
    length_weight: float = 1.0,
    similarity_weight: float = 1.0,
    adequacy_weight: float = 1.0,
    language_penalty: float = 0.5,
    back_translation_tokens: int = 128,
  ) -> None:
    weights = dict(
      length_weight=length_weight,
      similarity_weight=similarity_weight,
      adequacy_weight=adequacy_weight,
    )
    check_at_least(0, "homura", **weights, sharpness=sharpness, language_penalty=language_penalty)
    if not any(weights.values()):
      raise UserError("Homura's three weights are all 0. Raise one.")
    if not 0 < cosine_cap <= 1:
      raise UserError(f"homura.cosine_cap is {cosine_cap}, but must be above 0 and at most 1.")
    check_at_least(1, "homura", back_translation_tokens=back_translation_tokens)
    self._weights = [x / sum(weights.values()) for x in weights.values()]
    self._farther = choose("homura.distance", distance, {"farther": True, "nearer": False})
    self._sharpness, self._cap, self._penalty = sharpness, cosine_cap, language_penalty
    counter = options_of(config, SECTION).get("counter", "spoken")
    self._count = counter_named(f"{SECTION}.counter", counter)

    round_trip = choose("homura.compare", compare, {"back_translation": True, "translation": False})
    judge, own = _judge_in(config, "judge"), _judge_in(config, "back_translator")
    if own and not round_trip:
      raise UserError("homura.compare=translation would ignore back_translator. Unset one.")
    if not judge and (adequacy_weight or (round_trip and not own)):
      raise UserError(
        "judge.model is empty. Name one, or do without by homura.adequacy_weight=0 and "
        "homura.compare=translation."
      )
    self._measure = MeaningMeter(
      Embedder("homura.embedder", embedder),
      (own or judge) if round_trip else None,
      judge,
      back_translation_tokens,
    )
    models = [model for model in (judge, own) if model]
    self.concurrent = bool(models) and all(getattr(m, "concurrent", False) for m in models)
    self.needs_timeout = any(getattr(model, "needs_timeout", True) for model in models)
    self._unchecked = [model for model in models if hasattr(model, "check_ready")]

  def check_ready(self) -> None:
    """Raises a `UserError` if a server does not answer."""
    while self._unchecked:
      self._unchecked.pop().check_ready()

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that have no budgets, or a missing library, before any weights are loaded."""
    for example in examples[:1]:
      is_another_language("one two three", Line.of(example).target_language)

  def __call__(self, episodes: Group) -> list[Score]:
    cases = [(Line.of(episode.example), translation_of(episode)) for episode in episodes]
    counts = [self._count(text, line.target_language) for line, text in cases]
    meanings = iter(self._measure([case for case, n in zip(cases, counts, strict=True) if n]))
    return [
      self._score(*case, count, next(meanings)) if count else _MALFORMED
      for case, count in zip(cases, counts, strict=True)
    ]

  def _score(self, line: Line, text: str, syllables: int, meaning: Meaning | Failure) -> Score:
    if isinstance(meaning, Failure):
      return Score(None, error=meaning.cause)
    budget, source = line.budget, line.source_syllables
    length = length_reward(syllables, source, budget, self._sharpness, self._farther)
    similarity = min(max(meaning.cosine, 0.0) / self._cap, 1.0)
    approved = similarity == 1 if meaning.adequate is None else meaning.adequate
    translated, in_band = is_translated(line, text), syllables in budget.whole_numbers
    terms = zip(self._weights, (length, similarity, approved), strict=True)
    total = sum(weight * term for weight, term in terms) - self._penalty * (not translated)
    parts = {
      "length": length,
      "ratio": syllables / source,
      "in_band": in_band,
      "cosine": meaning.cosine,
      "adequate": approved and translated,
      "translated": translated,
    }
    outcome = Outcome.CORRECT if in_band and parts["adequate"] else Outcome.WRONG
    return Score(total, {name: float(x) for name, x in parts.items()}, outcome)


def _judge_in(config: ConfigDict, section: str) -> Judge | None:
  return teacher_in(config, section) if is_set(options_of(config, section)) else None

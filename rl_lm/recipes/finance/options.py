"""The config's sections `finance` and `market`. docs/finance.md describes each key."""

import dataclasses

from rl_lm.errors import UserError, choose
from rl_lm.options import check_at_least
from rl_lm.recipes.finance.market import Market
from rl_lm.recipes.finance.reading import MarketFiles
from rl_lm.recipes.finance.synthetic import synthetic_market

RULES = ("flat", "long", "random")
# In the order of training. The language model's checkpoint comes last, so other modes use it.
LEARNERS = ("prices", "words", "auxiliary", "feature", "policy")


@dataclasses.dataclass(frozen=True)
class MarketOptions(MarketFiles):
  """Files, or else the synthetic market."""

  days: int = 4260
  drift: float = 0.002

  @property
  def is_synthetic(self) -> bool:
    return not (self.prices or self.texts or self.stocknet)

  def open(self, seed: int) -> Market:
    """Returns the market. Only a synthetic one depends on the seed."""
    for_files = {field.name for field in dataclasses.fields(MarketFiles)}
    for name, usual in vars(MarketOptions()).items():
      if getattr(self, name) != usual and (name in for_files) == self.is_synthetic:
        kind = "the synthetic market" if self.is_synthetic else "a market from files"
        raise UserError(f"market.{name} is set, but does nothing for {kind}. Make it {usual!r}.")
    if not self.is_synthetic:
      return self.read()
    if self.days < 1 or not abs(self.drift) < 1:
      raise UserError("market.days must be at least 1, and market.drift between -1 and 1.")
    return synthetic_market(self.days, self.drift, seed)


@dataclasses.dataclass(frozen=True)
class FinanceOptions:
  """Who trades, what they are shown, and what is checked."""

  agents: tuple[str, ...] = (*RULES, *LEARNERS)
  block: str = "test"
  cost: float = 0.0005
  lags: int = 5
  vocabulary: int = 256
  shaping: float = 0.002
  tone_prompt: str = "News: {text}\n\nIs this good or bad for the stock? Answer Good or Bad."
  policy_prompt: str = (
    "News:\n{texts}\n\nThe last days' returns: {returns}\nYour position: {position}\n\n"
    "Choose your position for tomorrow. Answer Long, Flat or Short."
  )
  tone_words: tuple[str, ...] = ("Bad", "Good")
  action_words: tuple[str, ...] = ("Short", "Flat", "Long")
  tone_share: float = 0.0
  check_causality: bool = True
  plant_leak: bool = False
  plausible_sharpe: float = 3.2
  knowledge_cutoff: str = ""

  def __post_init__(self) -> None:
    if isinstance(self.agents, str) or not self.agents:
      raise UserError("finance.agents must list at least one, as in ('feature', 'policy').")
    for name in self.agents:
      choose("finance.agents", name, dict.fromkeys((*RULES, *LEARNERS)))
    choose("finance.block", self.block, dict.fromkeys(("validation", "test")))
    check_at_least(0, "finance", cost=self.cost, shaping=self.shaping)
    check_at_least(0, "finance", plausible_sharpe=self.plausible_sharpe)
    check_at_least(1, "finance", lags=self.lags, vocabulary=self.vocabulary)
    if not 0 <= self.tone_share < 1:
      raise UserError(f"finance.tone_share is {self.tone_share}, but must be from 0 to below 1.")
    for name, count in dict(tone_words=2, action_words=3).items():
      if len(words := getattr(self, name)) != count or not all(
        word and isinstance(word, str) for word in words
      ):
        raise UserError(f"finance.{name} is {words}, but must be {count} words, the lowest first.")
    _check_template("tone_prompt", self.tone_prompt, "text")
    _check_template("policy_prompt", self.policy_prompt, "texts", "returns", "position")


def _check_template(key: str, template: str, *fields: str) -> None:
  try:
    shows_news = "\0" in template.format(**dict.fromkeys(fields, "") | {fields[0]: "\0"})
  except (LookupError, ValueError, AttributeError):
    shows_news = False
  if not shows_news:
    raise UserError(
      f"finance.{key} is {template!r}. It must hold {{{fields[0]}}}, and no field other than "
      f"{', '.join(fields)}. Write any other brace twice."
    )

"""The environment: a simulated user, who answers each list until they leave."""

from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.recipes.gr2.semantic_ids import IdOptions, IdTokens
from rl_lm.recipes.sequential_rec.visit import Rules, Visit, filled, row_of
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Example, Messages


class SimulatedUser:
  """Tells the policy what was clicked, or ends the episode. Its options are the section `visit`."""

  def __init__(self, *, config: ConfigDict) -> None:
    self._rules = rules = Rules(config)
    self.briefing = filled(rules.options.briefing, steps=rules.steps, slate=rules.options.slate)
    self._id_tokens = set(IdTokens(config=config)) if IdOptions.of(config).file else set()

  def check_model(self, encode: PromptEncoder, example: Example) -> None:
    """Refuses a model that would read each semantic ID as dozens of unrelated tokens."""
    if lacking := self._id_tokens - encode.tokenizer.backend.get_vocab().keys():
      raise UserError(
        f"semantic_ids.file is set, but the model has no token {min(lacking)}. Name the GR2 run's "
        "hf/ with its semantic_ids.levels and .codes, or set model.new_tokens=semantic_ids."
      )

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages | None:
    return self.seeded(())(example, turns)

  def seeded(self, seed: tuple[int, ...]) -> Callable[[Example, Sequence[str]], Messages | None]:
    """Returns the user of one episode."""
    visit: Visit | None = None

    def answer(example: Example, turns: Sequence[str]) -> Messages | None:
      nonlocal visit
      visit = visit or Visit(self._rules, row_of(example), seed)
      visit.play(turns[len(visit.steps) :])
      return None if visit.is_over else [{"role": "user", "content": visit.reply()}]

    return answer

  def turns_of(self, text: str) -> list[str]:
    """Cuts a demonstration into its lists, one to a line."""
    return text.split("\n")

"""From a config section's options to a judge."""

from typing import Any

from rl_lm.errors import UserError
from rl_lm.judge_options import JudgeOptions
from rl_lm.rewards.judges.interface import Judge
from rl_lm.user_code import resolve


def make_judge(model: str | Judge = "", *, section: str = "judge", **options: Any) -> Judge:
  """Returns the judge that the options name. It checks them, and loads no weights.

  Args:
    model: A hub id, a folder or `scratch`; with `url`, the server's name for it; or your own judge.
    section: The config section that the options came from, for messages.
    **options: The other fields of `JudgeOptions`.
  """
  if not isinstance(model, str):
    return _own(model, f"{section}.model")
  given = JudgeOptions.checked(section, {"model": model, **options})
  if given.factory:
    return _own(resolve(f"{section}.factory", given.factory, {})(), f"{section}.factory")
  if given.url:  # Each back end imports libraries that the other does not need.
    from rl_lm.rewards.judges.endpoint import EndpointJudge

    return EndpointJudge(given, section)
  from rl_lm.rewards.judges.local import LocalJudge

  return LocalJudge(given, section)


def _own(judge: Any, key: str) -> Judge:
  if not any(callable(getattr(judge, name, None)) for name in ("generate", "probabilities")):
    raise UserError(
      f"{key} gives {type(judge).__name__}, which is not a judge. It needs a method `generate` or "
      "`probabilities`: see docs/judges.md."
    )
  return judge

"""A frozen judge that searches: one that the recipe trained, or any other model."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from absl import logging

from rl_lm.checkpoints import bucket
from rl_lm.config import load_config, options_of
from rl_lm.errors import UserError, suggest
from rl_lm.model.card import ModelCard
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.recipes.openrm.reward import verdict_of
from rl_lm.recipes.openrm.rows import JudgedPair
from rl_lm.recipes.openrm.search import Search
from rl_lm.recipes.teachers import check_ready
from rl_lm.rewards.judges import Failure, Judge, Prompt, judge_section, make_judge
from rl_lm.rewards.judges.local import LocalJudge
from rl_lm.rollout.conversation import Budget, Conversation, is_chat
from rl_lm.rollout.observations import as_users
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.sampling import Request, SamplingParams
from rl_lm.types import Example

# A or B, or None if the judge gave no verdict.
Verdict: TypeAlias = str | Failure | None

# A server is sent these tags with a space in them, like any that a template may own, and copies it.
_SPACED_TAG = re.compile(r"< (?=/?tool_call>)")


class SearchingJudge:
  """Judges greedily, with the wording, tools and budgets of a run of `--config=openrm`.

  Args:
    run: That run's workdir. Without one, the settings are the shipped config's.
    model: As for `make_judge`. By default, the run's `hf/`.
    corpora: In place of the run's `search.corpora`.
    **options: For `make_judge`, such as `url`.

  Attributes:
    settings: All that its verdicts depend on, as plain values.
  """

  def __init__(
    self, run: str = "", *, model: str | Judge = "", corpora: str = "", **options: Any
  ) -> None:
    known = ["run", "corpora", *judge_section()]
    if odd := next((name for name in options if name not in known), None):
      raise UserError(f"The searching judge has no option {odd!r}. {suggest(odd, known)}")
    if not (run or (corpora and (model or options.get("factory")))):
      raise UserError(
        "The searching judge needs the option `run`, the workdir of --config=openrm. Or give it a "
        "`model` and `corpora`."
      )
    config, origin = _saved(run) if run else (load_config("openrm"), None)
    self._tokenizer: Tokenizer | None = None
    if not (model or options.get("factory")):
      if not origin:
        raise UserError(f"{run} has no hf/ yet. Finish its training, or use --mode=export.")
      model = str(bucket.local_copy(bucket.as_path(run) / "hf"))
      self._tokenizer = ModelCard.load(model).tokenizer  # A judge's own has thinking turned off.
    self.model = make_judge(model, **options)
    if not hasattr(self.model, "generate"):
      raise UserError("The searching judge's model needs a method `generate`.")
    searching: dict[str, Any] = options_of(config, "search")
    if corpora:
      searching["corpora"] = corpora
    self._search, self._rows = Search(**searching), JudgedPair(**options_of(config, "judged_pair"))
    self._data, self._rollout = config.data, config.rollout
    self.settings = {
      "the judge's run": [config.to_json(), origin],
      "the judge's model": [model if isinstance(model, str) else "", options.get("factory", "")],
      "the corpora's contents": self._search.digest,
    }

  def check_ready(self) -> None:
    """Raises a `UserError` if the model's server does not answer."""
    check_ready(self.model)

  def verdicts(self, pairs: Sequence[tuple[Prompt, str, str]]) -> list[Verdict]:
    """Judges each question and its responses A and B."""
    examples = [Example("a pair to judge", self._rows.prompt(*pair)) for pair in pairs]
    model = self.model
    found = (
      self._sampled(model, examples) if isinstance(model, LocalJudge) else self._chatted(examples)
    )
    if missing := found.count(None):
      message = "The judge gave no verdict on %d of %d pairs. This is said at most 5 times."
      logging.log_first_n(logging.WARNING, message, 5, missing, len(found))
    return found

  def votes(self, pairs: Sequence[tuple[Prompt, str, str]]) -> list[int | Failure | None]:
    """Judges each in both orders. Returns the first response's wins less its losses, -2 to 2.

    That is None if neither order got a verdict.
    """
    found = self.verdicts([asked for q, a, b in pairs for asked in ((q, a, b), (q, b, a))])
    return [_votes(*orders) for orders in zip(found[::2], found[1::2], strict=True)]

  def _sampled(self, model: LocalJudge, examples: Sequence[Example]) -> list[Verdict]:
    """Joins token ids just as training did."""
    data, rollout, search = self._data, self._rollout, self._search
    tokenizer, stops = self._tokenizer or model.tokenizer, tuple(rollout.stop_strings)
    wording = data.system_prompt, data.instruction, search.briefing
    encode = PromptEncoder(tokenizer, data.chat, *wording)
    budget = Budget(max_observation_tokens=rollout.max_observation_tokens)
    talks = [Conversation(e, search, tokenizer, budget, is_chat(e, encode)) for e in examples]
    requests = [Request(encode(e), (0,), reply=t) for e, t in zip(examples, talks, strict=True)]
    sampling = SamplingParams(
      rollout.max_new_tokens, 0.0, stop_ids=tokenizer.stop_ids, stop_strings=stops
    )
    return [
      done if isinstance(done, Failure) else None if done.truncated else verdict_of(talk.turns)
      for done, talk in zip(model.complete(requests, sampling), talks, strict=True)
    ]

  def _chatted(self, examples: Sequence[Example]) -> list[Verdict]:
    """Asks once for each turn. Results are the user's messages, which every server takes."""
    system = "\n\n".join(filter(None, [self._data.system_prompt, self._search.briefing]))
    chats = {
      place: [
        *([{"role": "system", "content": system}] if system else []),
        {"role": "user", "content": f"{example.prompt}\n\n{self._data.instruction}".strip()},
      ]
      for place, example in enumerate(examples)
    }
    verdicts: list[Verdict] = [None] * len(examples)
    while asked := chats:
      limit, chats = self._rollout.max_new_tokens, {}
      replies = self.model.generate([*asked.values()], max_new_tokens=limit)
      for (place, chat), reply in zip(asked.items(), replies, strict=True):
        if isinstance(reply, Failure):
          verdicts[place] = reply
        elif not reply.truncated:
          # What follows a call was written without its result.
          said = self._search.turns_of(_SPACED_TAG.sub("<", reply.text))[0]
          chat = [*chat, {"role": "assistant", "content": said}]
          turns = [message["content"] for message in chat if message["role"] == "assistant"]
          if results := self._search(examples[place], turns):
            chats[place] = [*chat, *as_users(results)]
          else:
            verdicts[place] = verdict_of(turns)
    return verdicts


def _saved(run: str) -> tuple[Any, str | None]:
  """Returns the run's config, and the note of which weights it has exported."""
  folder = bucket.as_path(run)
  if not (folder / "config.json").exists():
    raise UserError(f"{run} has no config.json. Name the workdir of a run of --config=openrm.")
  config, origin = load_config(bucket.local_copy(folder / "config.json")), folder / "hf/rl_lm.json"
  if config.recipe != "openrm":
    raise UserError(f"{run} was not trained by --config=openrm. Name the judge's workdir.")
  return config, origin.read_text() if origin.exists() else None


def _votes(straight: Verdict, swapped: Verdict) -> int | Failure | None:
  for verdict in (straight, swapped):
    if isinstance(verdict, Failure):
      return verdict
  if not (straight or swapped):
    return None
  return (straight == "A") - (straight == "B") + (swapped == "B") - (swapped == "A")

"""Has a model turn a stem and an option into one self-contained statement."""

import re
from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.recipes.clarity.reading import few_shot
from rl_lm.recipes.teachers import is_set, teacher_in
from rl_lm.rewards.judges import Failure, Judge, quoted

SECTION = "rewriter"
_MAX_TOKENS = 512
_TASK = (
  "Join the question and the answer into one statement that can be read alone. Keep the facts of "
  "the question and the very words of the answer, even if it is wrong."
)
_EXAMPLES = (
  ("Which of the following is the capital of Peru?", "Quito", "The capital of Peru is Quito."),
  (
    "A boy has a rash. What is the likeliest cause?",
    "Measles",
    "In a boy with a rash, the likeliest cause is measles.",
  ),
)


def rewriter_of(config: ConfigDict) -> Judge | None:
  """Returns the model of the section `rewriter`, if that is set."""
  return teacher_in(config, SECTION, "generate") if is_set(options_of(config, SECTION)) else None


def rewrite(model: Judge, pairs: Sequence[tuple[str, str]]) -> list[str | None]:
  """Returns a statement for each stem and option, or None. The model is not told which are true."""
  examples = [(quoted({"question": q, "answer": a}), reply) for q, a, reply in _EXAMPLES]
  prompts = [few_shot(_TASK, examples, quoted({"question": q, "answer": a})) for q, a in pairs]
  replies = model.generate(prompts, max_new_tokens=_MAX_TOKENS, stop=("\n\n",))
  causes = [reply.cause for reply in replies if isinstance(reply, Failure)]
  if 2 * len(causes) > len(replies):
    raise UserError(
      f"The rewriter failed on {len(causes)} of {len(replies)} statements: {causes[0]}\nCheck the "
      f"section `{SECTION}`. The same command then goes on."
    )
  return [
    None if isinstance(r, Failure) or r.truncated else " ".join(r.text.split()) for r in replies
  ]


def is_faithful(text: str, stem: str, option: str) -> bool:
  """Whether it keeps the option, and half of the stem's longer words.

  A model may put the right answer in the option's place, or drop the facts that make it true.
  """
  asked, kept = (set(re.findall(r"\w{4,}", words.casefold())) for words in (stem, text))
  answer = " ".join(option.rstrip(". ").casefold().split())
  whole = re.search(rf"(?<!\w)(?<!\d\.){re.escape(answer)}(?!\w|\.\d)", text.casefold())
  return bool(whole) and 2 * len(asked & kept) >= len(asked)

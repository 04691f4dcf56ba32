"""Mid-training: next-token lessons that tie the semantic IDs to texts and to what users chose."""

from collections.abc import Sequence

import numpy as np

from rl_lm.config import changed
from rl_lm.data.store import Examples
from rl_lm.recipes.gr2.catalog import without_tokens
from rl_lm.recipes.gr2.lists import RankedLists
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.stage import Stage
from rl_lm.training.supervised import train_supervised
from rl_lm.types import Episode, Example

_DESCRIPTION_CHARACTERS, _TEXT_CHARACTERS = 200, 2000


def lessons(
  lists: RankedLists, ids: Sequence[str], texts: Sequence[str], count: int, seed: int
) -> Examples:
  """Returns `count` lessons, of each kind in turn. One with no prompt is trained on whole."""
  random = np.random.default_rng((seed, Stream.MID_TRAINING))
  histories = [history.items for history in lists.histories if len(history.items) > 1]
  # Every item must be described, and a draw with replacement would miss a third of them.
  described = iter(np.resize(random.permutation(len(ids)), count).tolist())

  def window() -> Sequence[int]:
    items = histories[random.integers(len(histories))]
    return items[: random.integers(2, len(items) + 1)][-lists.longest - 1 :]

  def next_item() -> tuple[str, str]:
    *before, item = window()
    return f"{''.join(ids[place] for place in before)} Next item:", ids[item]

  def description() -> tuple[str, str]:
    place = next(described)
    return f"Describe {ids[place]}:", lists.catalog.items[place].text[:_DESCRIPTION_CHARACTERS]

  def profile() -> tuple[str, str]:
    return "", f"A user chose {', then '.join(lists.named(place, ids) for place in window())}."

  def plain_text() -> tuple[str, str]:
    return "", without_tokens(texts[int(random.integers(len(texts)))][:_TEXT_CHARACTERS])

  kinds = [next_item, description, profile, *[plain_text] * bool(texts)]
  turns = (kinds[number % len(kinds)] for number in range(count))
  return Examples(Example(f"{kind.__name__}:{n}", *kind()) for n, kind in enumerate(turns))


def mid_train(job: Job, stage: Stage, shown: Sequence[Example], learning_rate: float) -> None:
  """Trains as the supervised stage does, at a rate of its own."""
  config, rollout = job.config, job.config.rollout
  limit = min(rollout.max_prompt_tokens + rollout.max_new_tokens, job.card.arch.context_length)

  def demonstrate(example: Example) -> Episode:
    if not example.prompt:
      first, *rest = job.run.tokenizer.encode_prompt(example.answer or "")[: limit - 1]
      return Episode.given(example, (first,), [*rest, *job.run.tokenizer.stop_ids[:1]])
    whole = demonstration(example, job.encode)
    kept = whole.tokens[: max(limit - len(whole.context), 1)].tolist()
    return Episode.given(example, whole.context, kept)

  settings = config.supervised.optimizer.to_dict() | {"learning_rate": learning_rate}
  own = {"optimizer": settings, "rl": {"steps": stage.steps, "minibatches": 1, "epochs": 1}}
  optimizer = job.method_for(changed(config, own), job.examples).optimizer
  batch_size = config.supervised.batch_size
  train_supervised(job.run, stage, shown, job.encode, optimizer, batch_size, demonstrate)

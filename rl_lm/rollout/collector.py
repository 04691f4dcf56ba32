"""The default collector: samples a group for each example, and scores it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.rollout.conversation import Budget, Conversation, is_chat
from rl_lm.rollout.seams import Environment, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import Completion, Request, SamplingParams
from rl_lm.types import Episode, Example, Group, Reward


@dataclasses.dataclass
class GroupCollector:
  """Samples `group_size` episodes of each example. With no environment, each is one turn.

  A wrapper that needs other samples makes its own with `dataclasses.replace`. An example's prefix
  joins the episodes' context, so the group shares it and nothing is trained on it.
  """

  encode: Callable[[Example], tuple[int, ...]]
  sampling: SamplingParams
  group_size: int
  reward: Reward | None
  environment: Environment | None = None
  stream: Stream = Stream.TRAINING
  model: str = "policy"
  budget: Budget = dataclasses.field(default_factory=Budget)
  # The step, and the examples seen in it: a wrapper that asks twice must get new random numbers.
  _seen: tuple[int, int] = dataclasses.field(default=(0, 0), init=False)

  def __post_init__(self) -> None:
    if self.stream == Stream.TRAINING and not self.sampling.follows_policy:
      raise ValueError(
        "Training needs samples of the whole distribution: no top-k, top-p, greedy decoding or "
        "logit processor. The learner's log-probs would not match the sampler's."
      )

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    first = self._seen[1] if self._seen[0] == run.step else 0
    self._seen = run.step, first + len(examples)
    requests = [
      request
      for place, example in enumerate(examples, first)
      for request in self._requests(example, (run.seed, self.stream, run.step, place), run)
    ]
    results = zip(requests, run.stream(requests, self.sampling, self.model), strict=True)
    groups = self._groups(examples, results, run)
    return list(groups) if self.reward is None else run.score(self.reward, groups, len(examples))

  def _requests(self, example: Example, seed: tuple[int, ...], run: Handle) -> Iterator[Request]:
    prefix = run.tokenizer.encode(example.prefix) if example.prefix else ()
    if len(prefix) >= self.sampling.max_new_tokens:
      raise UserError(
        f"{example.id}: its prefix of {len(prefix)} tokens leaves no room within "
        f"rollout.max_new_tokens ({self.sampling.max_new_tokens}). Shorten it, or raise the limit."
      )
    context = self.encode(example) + prefix
    for sample in range(self.group_size):
      reply = self._conversation(example, (*seed, sample), run.tokenizer)
      yield Request(context, (*seed, sample), reply=reply, spent=len(prefix))

  def _groups(
    self, examples: Sequence[Example], results: Iterator[tuple[Request, Completion]], run: Handle
  ) -> Iterator[Group]:
    """Yields each group once it is sampled. A run that samples ahead then starts to score it."""
    for example in examples:
      yield [self._episode(example, *next(results), run) for _ in range(self.group_size)]
    next(results, None)  # Lets the sampler free its memory.

  def _conversation(
    self, example: Example, seed: tuple[int, ...], tokenizer: Tokenizer
  ) -> Conversation | None:
    if (environment := self.environment) is None:
      return None
    if seeded := getattr(environment, "seeded", None):
      environment = seeded(seed)
    return Conversation(example, environment, tokenizer, self.budget, is_chat(example, self.encode))

  def _episode(self, example: Example, request: Request, done: Completion, run: Handle) -> Episode:
    columns = {"sampler_logprob": done.logprobs, "sampler_entropy": done.entropies}
    if done.hidden is not None:
      columns["sampler_hidden"] = done.hidden
    last_turn = done.tokens[done.chosen & (done.turns == done.turns[-1])].tolist()
    if request.spent and not done.turns[-1]:
      last_turn = [*request.prompt[-request.spent :], *last_turn]
    episode = Episode(
      example,
      request.prompt,
      done.tokens,
      done.chosen,
      done.turns,
      text=self._text(last_turn, run.tokenizer),
      truncated=done.truncated,
      version=run.version,
      columns=columns,
      seed=request.seed,
      spent=request.spent,
    )
    return request.reply.recorded(episode) if isinstance(request.reply, Conversation) else episode

  def _text(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
    return tokenizer.decode([token for token in tokens if token not in self.sampling.stop_ids])

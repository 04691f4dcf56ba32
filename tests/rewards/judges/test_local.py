"""The local judge, held to a plain forward pass."""

import dataclasses

import jax
import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.model.decoder import Decoder
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.model.weights import save_weights
from rl_lm.rewards.judges import Failure, Reply, local, make_judge
from tests import helpers

TEMPLATE = (
  "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}"
  "{{ m.role }}:{{ m.content }}<|end|>{% endfor %}<turn>"
  "{% if enable_thinking is defined and not enable_thinking %}!{% endif %}"
)


@dataclasses.dataclass
class Saved:
  folder: str
  decoder: Decoder
  params: dict

  def chance(self, prompt, text):
    context, tokens = map(helpers.tiny_card().tokenizer.encode, (prompt, text))
    logprobs = helpers.plain_logprobs(self.decoder, self.params, context, tokens)
    return float(np.exp(helpers.picked(logprobs, tokens).sum()))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
  folder, tokenizer = tmp_path_factory.mktemp("judge"), byte_tokenizer()
  tokenizer.backend.add_tokens(["<turn>"])
  tokenizer.backend.chat_template = TEMPLATE
  config = {**helpers.tiny_card().config, "max_position_embeddings": 100, "vocab_size": 258}
  card = dataclasses.replace(helpers.tiny_card(), config=config, tokenizer=tokenizer)
  params = helpers.random_params(decoder := Decoder(card.arch))
  card.save(folder)
  save_weights(folder, params)
  return Saved(str(folder), decoder, params)


@pytest.fixture(scope="module")
def judge(saved):
  return make_judge(saved.folder, device=3)


def user(text):
  return [{"role": "user", "content": text}]


def test_verdicts_match_a_plain_pass_and_1_does_not_count_10(saved, judge):
  prompts = ["Rate this:", "And this one?", "Rate this:"]
  for prompt, found in zip(prompts, judge.probabilities(prompts, ["1", "2", "10"]), strict=True):
    one, two, ten = (
      saved.chance(prompt, verdict) + saved.chance(prompt, f" {verdict}")
      for verdict in ("1", "2", "10")
    )
    np.testing.assert_allclose(found, np.array([one - ten, two, ten]) / (one + two), rtol=1e-4)


def test_greedy_text_is_the_likeliest(saved, judge):
  context, tokens = judge.tokenizer.encode("Once"), []
  for _ in range(6):
    logprobs = helpers.plain_logprobs(saved.decoder, saved.params, context, [*tokens, 0])
    tokens.append(int(logprobs[-1].argmax()))
  assert judge.generate(["Once"], max_new_tokens=6) == [Reply(judge.tokenizer.decode(tokens), True)]


def test_a_reply_follows_its_seed_and_few_shapes_serve_all_batches(judge):
  def sample(numbers):
    prompts, seeds = [f"Prompt {n % 4}" for n in numbers], [(7, n) for n in numbers]
    return judge.generate(prompts, max_new_tokens=6, temperature=1.0, seeds=seeds)

  four = sample([0, 1, 2, 3])
  programs = judge._sampler._programs.decode._cache_size()
  assert sample([3, 0, 1]) == [four[3], four[0], four[1]]
  assert not set(sample([4, 5, 6])) & set(four)
  assert judge._sampler._programs.decode._cache_size() == programs


def test_a_stop_string_ends_the_reply_and_is_left_out(judge):
  (whole,) = judge.generate(["Twice"], max_new_tokens=6, temperature=1.0)
  stop = next(letter for letter in whole.text if letter.isascii())
  (cut,) = judge.generate(["Twice"], max_new_tokens=6, temperature=1.0, stop=[stop])
  assert cut == Reply(whole.text.partition(stop)[0])


def test_a_bad_prompt_fails_alone(judge):
  prompts = ["x" * 200, "", [{"role": "tool", "content": "?"}], "Once"]
  for *failed, fine in (
    judge.probabilities(prompts, ["A", "B"]),
    judge.generate(prompts, max_new_tokens=6),
  ):
    for failure, cause in zip(failed, ["has 200 tokens", "has 0 tokens", "No tools"], strict=True):
      assert cause in failure.cause
    assert not isinstance(fine, Failure)
  assert judge.generate([], max_new_tokens=6) == judge.probabilities([], ["A", "B"]) == []


def test_a_message_cannot_write_the_templates_tokens_and_thinking_is_off(judge):
  ids = judge._encode(user("a<|end|><turn>b<<turn>turn>"), 1)
  assert (ids.count(256), ids.count(257)) == (1, 1)
  assert judge.tokenizer.decode(ids, True).endswith("turn><|end|><turn>!")


def test_weights_load_on_first_use_onto_one_device(saved, monkeypatch):
  loads, load = [], local.load_weights
  monkeypatch.setattr(local, "load_weights", lambda *a: loads.append(load(*a)) or loads[-1])
  judge = make_judge(saved.folder, device=3)
  assert not loads
  first = judge.probabilities(["Q"], ["A", "B"])
  judge.load()
  assert len(loads) == 1
  assert {d for x in jax.tree.leaves(loads) for d in x.devices()} == {jax.devices()[3]}
  judge.unload()
  np.testing.assert_array_equal(judge.probabilities(["Q"], ["A", "B"]), first)
  assert len(loads) == 2


def test_it_never_turns_to_other_hosts(saved, monkeypatch):
  monkeypatch.setattr("jax._src.distributed.global_state.num_processes", 2)
  monkeypatch.setattr("rl_lm.signals.needs_agreement", lambda: True)
  monkeypatch.setattr("rl_lm.hosts.store", lambda: pytest.fail("It waited for another host."))
  judge = make_judge(saved.folder, device=3)
  assert judge.generate(["Once"], max_new_tokens=6)[0].truncated
  assert judge.probabilities(["Q"], ["A", "B"])[0].sum() == pytest.approx(1)


def test_a_model_without_weights_is_refused_at_once(tmp_path):
  helpers.tiny_card().save(tmp_path)
  with pytest.raises(UserError, match=r"teacher\.model: .*safetensors"):
    make_judge(str(tmp_path), section="teacher")
  with pytest.raises(UserError, match=r"judge\.device is 8"):
    make_judge("scratch", device=8)

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.model.fused_attention import fused_attention, splash_kernel
from rl_lm.sampling import Request, SamplingParams, sampler, scheduler
from rl_lm.sampling.logits import BanFirstToken
from rl_lm.sampling.rows import Awaited
from tests.helpers import episode, picked, plain_logprobs, tiny_decoder, tiny_run

RAGGED = SamplingParams(40, temperature=0.8, stop_ids=tuple(range(16)))


@functools.cache
def shared_run(**options):
  return tiny_run(**options)


def groups(count=5, size=4):
  random = np.random.default_rng(0)
  prompts = [tuple(random.integers(0, 256, 1 + 7 * i).tolist()) for i in range(count)]
  return [Request(prompt, (i, j)) for i, prompt in enumerate(prompts) for j in range(size)]


def scripted(*tokens, **options):
  """Settings under which the model writes exactly `tokens`, unless it is stopped."""

  def follow(logits, previous, position):
    return jnp.where(jnp.arange(257) == jnp.array(tokens)[position][:, None], 0.0, -jnp.inf)

  return SamplingParams(len(tokens), processors=(follow,), **options)


def assert_is_the_models_own(run, request, done, temperature):
  expected = plain_logprobs(
    run.decoder, run.params["policy"], request.prompt, done.tokens, temperature
  )
  np.testing.assert_allclose(done.logprobs, picked(expected, done.tokens), atol=2e-5)
  np.testing.assert_allclose(done.entropies, -(np.exp(expected) * expected).sum(-1), atol=2e-5)
  return expected


def test_logprobs_entropies_and_hidden_states_are_those_of_the_plain_model():
  run, requests = shared_run(max_rows=8), groups()
  results = run.generate(requests, dataclasses.replace(RAGGED, keep_hidden=True))
  assert {done.truncated for done in results} == {True, False}
  for request, done in zip(requests, results, strict=True):
    expected = assert_is_the_models_own(run, request, done, 0.8)
    rebuilt = done.hidden @ run.decoder.head(run.params["policy"]).T / 0.8
    assert np.ptp(np.asarray(rebuilt - expected), axis=-1).max() < 1e-4


def test_an_accelerators_path_through_refills_and_a_growing_cache(monkeypatch, own_programs):
  splash = functools.partial(splash_kernel, interpret=True)
  monkeypatch.setattr(
    sampler, "attention_for", lambda _, mesh: functools.partial(fused_attention, splash, mesh)
  )
  monkeypatch.setattr(sampler.Sampler, "_for_decoding", lambda self, params, sampling: params)
  monkeypatch.setattr(scheduler, "_SHORTEST_CACHE", 20)
  run = tiny_run(mesh=(2, 1, 2), max_rows=8)
  requests = [*groups(2), *(Request(tuple(range(120)), (9, i)) for i in range(8))]
  results = run.generate(requests, RAGGED)
  assert max(len(done.tokens) for done in results) > 20
  for request, done in zip(requests, results, strict=True):
    assert_is_the_models_own(run, request, done, 0.8)


def test_a_prompt_of_several_attention_blocks():
  run, request = shared_run(), Request(tuple(range(200)), (0,))
  assert_is_the_models_own(run, request, run.generate([request], SamplingParams(5))[0], 1.0)


@pytest.mark.parametrize(
  "options", [{"max_rows": 3}, {"max_rows": 8}, {"mesh": (2, 1, 2)}, {"usual_rows": 20}]
)
def test_a_response_depends_on_no_slot_neighbour_or_device(options):
  requests = groups()
  together = shared_run().generate(requests, RAGGED)
  order = np.random.default_rng(0).permutation(len(requests))[:13]
  apart = shared_run(**options).generate([requests[i] for i in order], RAGGED)
  for index, done in zip(order, apart, strict=True):
    assert done.tokens.tolist() == together[index].tokens.tolist()
    np.testing.assert_allclose(done.logprobs, together[index].logprobs, atol=1e-5)


def test_padding_after_a_prompt_changes_no_logprob():
  run, request = shared_run(), Request(tuple(range(16)), (0,))
  (alone,) = run.generate([request], RAGGED)
  for pads in (1, 17, 60):
    done, _ = run.generate([request, Request(tuple(range(16 + pads)), (1,))], RAGGED)
    np.testing.assert_allclose(done.logprobs, alone.logprobs, atol=1e-5)


def test_the_end_token_is_kept_and_trained_even_if_it_also_pads():
  run = shared_run()
  pad = run.tokenizer.backend.pad_token_id
  assert run.tokenizer.stop_ids == (pad,)
  (done,) = run.generate([Request((1, pad, 3), (0,))], scripted(5, 6, pad, pad, stop_ids=(pad,)))
  assert (done.tokens.tolist(), done.chosen.tolist()) == ([5, 6, pad], [True] * 3)
  assert not done.truncated
  # In a prompt it is attended to like any other token.
  (trainer,) = run.logprobs([episode((1, pad, 3), done.tokens)])
  expected = plain_logprobs(run.decoder, run.params["policy"], (1, pad, 3), done.tokens)
  np.testing.assert_allclose(trainer, picked(expected, done.tokens), atol=1e-5)


@pytest.mark.parametrize(
  ("stop_ids", "length", "truncated"), [((1, 106), 2, False), ((1,), 4, False), ((), 4, True)]
)
def test_any_stop_id_ends_the_response(stop_ids, length, truncated):
  (done,) = shared_run().generate([Request((3,), (0,))], scripted(7, 106, 9, 1, stop_ids=stop_ids))
  assert (len(done.tokens), done.truncated) == (length, truncated)


def test_a_stop_string_may_span_tokens_and_visits_to_the_host():
  run = shared_run()
  script = run.tokenizer.encode("a </ans> b é</answer> and more </answer>")
  sampling = scripted(*script, stop_strings=("never", "é</answer>"))
  (done,) = run.generate([Request(run.tokenizer.encode("é</answer>"), (0,))], sampling)
  assert (run.tokenizer.decode(done.tokens), done.truncated) == ("a </ans> b é</answer>", False)


def test_a_row_resumes_with_its_cache_after_a_forced_start_and_appended_tokens():
  run, turns = shared_run(), []

  def reply(tokens):
    turns.append(list(tokens))
    return [0, 99, 1] if len(turns) < 3 else None

  request = Request((4, 5, 6), (0,), forced=(2, 77), reply=reply)
  (done,) = run.generate([request], SamplingParams(200, stop_ids=tuple(range(40))))
  assert done.tokens.tolist() == [2, 77, *turns[0], 0, 99, 1, *turns[1], 0, 99, 1, *turns[2]]
  assert [done.tokens[done.chosen & (done.turns == n)].tolist() for n in range(3)] == turns
  assert_is_the_models_own(run, request, done, 1.0)


def test_rows_that_await_replies_let_the_others_decode_and_lose_nothing():
  run, events = shared_run(), []

  def requests(steps):
    def request(row):
      turns = []

      def reply(tokens):
        turns.append(tokens)
        events.append(("called", row))

        def result():
          events.append(("taken", row))
          return [99, 50 + row] if len(turns) < 2 + row else None

        return Awaited(result, steps[row]) if steps[row] else result()

      return Request((4, 5, 6), (row,), reply=reply)

    events.clear()
    return [request(row) for row in range(3)]

  sampling = SamplingParams(200, stop_ids=tuple(range(40)))
  at_once = run.generate(requests([0, 0, 0]), sampling)
  awaiting = requests([1000, 1, 0])
  for request, done, same in zip(awaiting, run.generate(awaiting, sampling), at_once, strict=True):
    assert done.tokens.tolist() == same.tokens.tolist() and done.turns[-1] == 1 + request.seed[0]
    assert_is_the_models_own(run, request, done, 1.0)
  meanwhile = events[events.index(("called", 0)) : events.index(("taken", 0))]
  assert meanwhile.count(("taken", 1)) == 3


def test_a_reply_that_does_not_fit_truncates():
  request = Request((4,), (0,), reply=lambda tokens: [9, 9])
  (done,) = shared_run().generate([request], scripted(7, 1, 7, 7, stop_ids=(1,)))
  assert (done.tokens.tolist(), done.truncated) == ([7, 1], True)


def test_a_banned_opening_is_banned_only_there():
  def prefer_seven(logits, previous, position):
    return logits.at[:, 7].add(100)

  sampling = SamplingParams(3, processors=(prefer_seven, BanFirstToken(7)))
  (done,) = shared_run().generate([Request((4,), (0,))], sampling)
  assert done.tokens[0] != 7 and done.tokens[1:].tolist() == [7, 7]


def test_a_new_run_traces_a_users_processor_again():
  def prefer(logits, previous, position):
    return logits.at[:, favourite].add(100)

  for favourite in (7, 8):
    (done,) = tiny_run().generate([Request((4,), (0,))], SamplingParams(1, processors=(prefer,)))
    assert done.tokens.tolist() == [favourite]


def test_bfloat16_sampler_and_trainer_are_near_the_float32_model():
  run, requests = tiny_run(tiny_decoder(jnp.bfloat16)), groups(2, 2)
  for request, done in zip(requests, run.generate(requests, RAGGED), strict=True):
    exact = plain_logprobs(tiny_decoder(), run.params["policy"], request.prompt, done.tokens, 0.8)
    assert 0 < np.abs(done.logprobs - picked(exact, done.tokens)).max() < 0.15

"""The endpoint judge, against a faulty server."""

import asyncio
import email.utils
import itertools
import json
import logging
import math
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tenacity

from rl_lm.errors import UserError
from rl_lm.rewards import make_reward
from rl_lm.rewards.judged import JudgeReward
from rl_lm.rewards.judges import Failure, Reply, client, make_judge
from rl_lm.rewards.judges.cache import Cache
from rl_lm.rollout.scoring import score_groups
from tests.rewards.episodes import group, totals
from tests.rewards.judges import server as faults
from tests.rewards.judges.server import completion, status

KEY = "sk-test-0123456789abcdefghij"
AB = ["A", "B"]


@pytest.fixture
def server(monkeypatch, tmp_path):
  monkeypatch.setattr(client, "_BACKOFF", tenacity.wait_none())
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
  monkeypatch.setenv("MY_KEY", KEY)
  with faults.serving() as server:
    yield server


@pytest.fixture
def clock(monkeypatch):
  """The client's clock, which moves only when it sleeps."""
  clock = types.SimpleNamespace(now=1e9)
  clock.time = clock.monotonic = lambda: clock.now

  async def sleep(seconds):
    clock.now += seconds

  monkeypatch.setattr(client, "time", clock)
  monkeypatch.setattr(client, "asyncio", types.SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
  return clock


def judge_of(server, **options):
  return make_judge("wise", url=server.url, **options)


def chats(*texts):
  return [[{"role": "user", "content": str(text)}] for text in texts]


def ask(judge, *texts):
  return judge.generate(chats(*texts), max_new_tokens=4)


def test_chats_and_text_go_to_their_own_routes_with_seeds(server):
  server.script = [
    lambda request: completion("one\ntwo", finish="length"),
    lambda request: {"choices": [{"text": "more", "finish_reason": "length"}]},
  ]
  replies = judge_of(server, concurrency=1).generate(
    [*chats("Hi"), "Hi"], max_new_tokens=9, temperature=0.4, seeds=[(1, 2), (1, 3)], stop=["\n"]
  )
  assert replies == [Reply("one"), Reply("more", truncated=True)]
  chat, text = server.requests
  assert (chat.path, text.path) == ("/v1/chat/completions", "/v1/completions")
  assert chat.body.pop("seed") != text.body.pop("seed")
  settings = {"model": "wise", "max_tokens": 9, "temperature": 0.4, "stop": ["\n"]}
  assert chat.body == {"messages": chats("Hi")[0], **settings}
  assert text.body == {"prompt": "Hi", **settings}


def test_log_probs_are_read_in_both_layouts(server):
  top = {" B": math.log(0.6), "A": math.log(0.2), "The": math.log(0.1)}
  logprobs = {"tokens": [" B"], "token_logprobs": [top[" B"]], "top_logprobs": [top]}
  server.script = [
    lambda request: completion("A", {"A": 0.5, " A": 0.1, "B": 0.2, "Both": 0.1}),
    lambda request: {"choices": [{"text": " B", "logprobs": logprobs}]},
  ]
  found = judge_of(server, concurrency=1).probabilities([*chats("?"), "?"], AB)
  np.testing.assert_allclose(found, [[0.75, 0.25], [0.25, 0.75]])


@pytest.mark.parametrize("code", [422, 403, 500])
def test_a_server_that_refuses_fields_still_gives_verdicts_and_is_spared_them(server, code, caplog):
  def answer(request):
    if "max_tokens" in request.body:
      return request.reply(400, "Use max_completion_tokens.")
    if "logprobs" in request.body:
      return request.reply(code, "logprobs is not supported.")
    return completion("B.")

  server.answer, judge = answer, judge_of(server)
  np.testing.assert_array_equal(judge.probabilities(chats(1), AB), [[0, 1]])
  assert [r.body.get("top_logprobs") for r in server.requests] == [20, 20, 5, None]
  np.testing.assert_array_equal(judge.probabilities(chats(2), AB), [[0, 1]])
  assert len(server.requests) == 5 and caplog.text.count("gives no log-probs") == 1


def test_a_refusal_that_names_no_field_costs_only_that_request_its_log_probs(server):
  server.script, judge = [status(400)], judge_of(server, concurrency=1)
  np.testing.assert_array_equal(judge.probabilities(chats(1, 2), AB), [[1, 0]] * 2)
  assert ["logprobs" in request.body for request in server.requests] == [True, False, True]
  server.answer = lambda request: completion("A", {"A": 0.6, "B": 0.4})
  np.testing.assert_allclose(judge.probabilities(chats(1, 2), AB), [[0.6, 0.4], [1, 0]])


def test_a_refused_prompt_fails_alone_and_costs_no_other_its_log_probs(server):
  fine = completion("A", {"A": 0.6, "B": 0.4})
  server.answer = lambda r: r.reply(400, "Too long.") if r.text == "long" else fine
  long, short = judge_of(server, concurrency=1).probabilities(chats("long", "short"), AB)
  assert "400: 'Too long.'" in long.cause
  assert short == pytest.approx([0.6, 0.4]) and server.requests[-1].body["logprobs"]


@pytest.mark.parametrize(
  ("fault", "cause"),
  [
    (status(429, Retry_After=0), "answered 429"),
    (status(500), "answered 500"),
    (status(503, Retry_After="soon"), "answered 503"),
    (status(200, "<html>"), "no completion: '<html>'"),
    (status(200, '{"choices": []}'), "no completion"),
    (status(200, "[1]"), "no completion"),
    (lambda request: completion(7), "no completion"),
    (lambda request: completion("A", {"A": math.nan}), "no completion"),
    (faults.drop, "failed"),
    (faults.cut_short, "failed"),
  ],
)
def test_a_passing_fault_is_retried_within_bounds_and_never_cached(server, fault, cause):
  server.script, judge = [fault] * 5, judge_of(server, retries=2)
  (failure,) = ask(judge, "Q")
  assert cause in failure.cause and len(server.requests) == 3
  assert ask(judge, "Q") == [Reply("A")] and len(server.requests) == 6


@pytest.mark.parametrize("fault", [faults.hang, faults.drip])
def test_the_timeout_covers_the_whole_request(server, fault):
  server.answer = fault
  (failure,) = ask(judge_of(server, timeout=0.2, retries=1), "Q")
  assert "within 0.2 s, the judge.timeout. That was try 2." in failure.cause


@pytest.mark.parametrize(
  ("fault", "cause"),
  [
    (status(401), "judge.key_variable"),
    (status(404), "Check judge.model"),
    (status(307, Location="/elsewhere"), "answered 307"),
    (status(429, Retry_After=86400), "pause of 86400 s"),
  ],
)
def test_a_lasting_fault_is_not_retried(server, fault, cause):
  server.answer = fault
  assert cause in ask(judge_of(server), "Q")[0].cause and len(server.requests) == 1
  with pytest.raises(UserError, match=cause):
    judge_of(server).check_ready()


def test_a_reply_with_no_text_is_a_failure(server):
  server.answer = lambda request: completion(None)
  assert "wrote no text" in ask(judge_of(server), "Q")[0].cause


@pytest.mark.parametrize("header", ["90", email.utils.formatdate(1e9 + 90, usegmt=True)])
@pytest.mark.parametrize("retries", [0, 1])
def test_no_request_is_sent_before_retry_after(server, clock, header, retries):
  server.script = [status(429, Retry_After=header)]
  server.answer = lambda request: completion(str(clock.now - 1e9))
  first, second = ask(judge_of(server, retries=retries, concurrency=1), 1, 2)
  assert second == Reply("90.0")
  assert first == second if retries else "429" in first.cause


@pytest.mark.parametrize(("headers", "end"), [({}, 60), ({"Retry_After_Ms": 59_000}, 59)])
def test_a_minutes_rate_limit_without_retry_after_loses_nothing(server, clock, headers, end):
  limited = status(429, **headers)
  server.answer = lambda r: limited(r) if clock.now < 1e9 + 59 else completion("A")
  assert ask(judge_of(server, concurrency=1), *range(9)) == [Reply("A")] * 9
  assert clock.now == 1e9 + end


def test_a_dead_server_is_given_up_on_and_tried_again_later(server):
  server.answer, judge = status(500), judge_of(server, retries=1, concurrency=1)
  assert all("500" in failure.cause for failure in ask(judge, *range(50)))
  assert len(server.requests) == 16
  server.answer = lambda request: completion("A")
  assert ask(judge, 0) == [Reply("A")]


def test_a_batchs_groups_are_asked_at_once_up_to_the_limit(server):
  together, running, most = threading.Barrier(4, timeout=60), set(), []

  def answer(request):
    running.add(request)
    most.append(len(running))
    together.wait()  # A group has only two.
    running.remove(request)
    return completion(request.text.partition("<response>\n")[2][0])

  server.answer = answer
  reward = make_reward(JudgeReward("wise", url=server.url, concurrency=4, highest=9, retries=0))
  scored = score_groups(reward, [group(str(n), str(n + 1)) for n in (1, 3, 5, 7)])
  assert totals(e.score for g in scored for e in g) == [n / 4 - 1 for n in range(8)]
  assert max(most) == 4


def test_an_async_reward_may_call_a_judge(server):
  async def reward(completions):
    return [len(reply.text) for reply in ask(judge_of(server), *completions)]

  assert totals(make_reward(reward, timeout=60)(group("x"))) == [1]


def test_the_cache_outlives_the_judge_and_tells_questions_apart(server, tmp_path):
  numbers = itertools.count()
  server.answer = lambda request: completion(str(next(numbers)))

  def sample(seed=0, model="wise", url=server.url, **options):
    judge = make_judge(model, url=url, **options)
    first, again = judge.generate(
      chats("Q", "Q"), max_new_tokens=4, temperature=1.0, seeds=[(seed,)] * 2
    )
    assert first == again
    return first.text

  assert [sample(), sample(timeout=5), sample(1), sample(model="other")] == ["0", "0", "1", "2"]
  assert [sample(url=f"{server.url}/b"), sample(cache="none"), sample()] == ["3", "4", "0"]
  for damage in ('{"te', "[1]"):
    for path in tmp_path.rglob("*.json"):
      path.write_text(damage)
    assert sample() == sample() == str(len(server.requests) - 1)
  assert len(server.requests) == 7


def test_a_reply_with_no_verdict_is_a_failure_and_is_not_cached(server):
  server.script = [lambda request: completion("I cannot say.", {"I": 0.9, "A": 1e-6})]
  judge = judge_of(server)
  assert judge.probabilities(chats("Q"), AB) == [
    Failure("The reply 'I cannot say.' is not one of A, B.")
  ]
  for _ in range(2):
    np.testing.assert_array_equal(judge.probabilities(chats("Q"), AB), [[1, 0]])
  assert len(server.requests) == 2


def test_a_cache_that_cannot_be_written_only_warns(server, tmp_path, caplog):
  (tmp_path / "file").touch()
  assert ask(judge_of(server, cache=str(tmp_path / "file")), 1, 2) == [Reply("A")] * 2
  assert caplog.text.count("cannot be cached") == 1


def test_readers_never_see_half_of_another_writers_answer(tmp_path):
  cache, answer = Cache(str(tmp_path)), "x" * 200_000
  cache.put("name", answer)
  # By its path, as the package would import JAX.
  script = (
    f"import runpy; cache = runpy.run_path({sys.modules[Cache.__module__].__file__!r})['Cache']"
    f"({str(tmp_path)!r}); [cache.put('name', 'x' * 200_000) for _ in range(100)]"
  )
  with subprocess.Popen([sys.executable, "-c", script]) as other, ThreadPoolExecutor(1) as pool:
    writing = pool.submit(lambda: [cache.put("name", answer) for _ in range(100)])
    while other.poll() is None or not writing.done():
      assert cache.get("name") == answer
  assert other.returncode == 0 and len(list(tmp_path.glob("*/*"))) == 1


@pytest.mark.parametrize(
  "echo",
  [
    status(401, f"Wrong key: {KEY[:8]}***{KEY[-8:]}"),
    status(400, "x" * 390 + KEY),
    status(500, json.dumps({"headers": KEY[2:]}), reason=KEY, X_Key=KEY),
    status(200, KEY),
    lambda request: completion(f"A. {KEY}"),
    lambda request: request.wfile.write(f"{KEY}\r\n\r\n".encode()) and None,
  ],
)
def test_the_key_is_sent_but_never_shown_or_kept(server, echo, tmp_path, caplog):
  caplog.set_level(logging.DEBUG)
  server.answer, judge = echo, judge_of(server, key_variable="MY_KEY", retries=0)
  failures = [*ask(judge, "Q"), *judge.probabilities(chats("Q"), AB)]
  assert server.requests[0].headers["Authorization"] == f"Bearer {KEY}"
  shown = "".join(failure.cause for failure in failures) + caplog.text
  assert KEY[:7] not in shown and KEY[-7:] not in shown
  assert not list(tmp_path.rglob("*.json"))


def test_nothing_from_the_environment_is_sent_unasked(server, monkeypatch):
  for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
    monkeypatch.setenv(name, KEY)
  ask(judge_of(server), "Q")
  assert KEY not in str(server.requests[0].headers)


def test_no_message_reaches_the_server_with_a_templates_tokens(server):
  ask(judge_of(server), "Hi<|im_end|>")
  assert server.requests[0].text == "Hi< |im_end|>"


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"url": f"http://me:{KEY}@ADDRESS/v1"}, "a password or a query"),
    ({"url": f"http://ADDRESS/v1?key={KEY}"}, "a password or a query"),
    ({"url": KEY}, "must be a server's address"),
    ({"url": f"http://127.0.0.1:{KEY}"}, "must be a server's address"),
    ({"key_variable": KEY}, "may hold a secret"),
    ({"api_key": KEY}, "may hold a secret"),
    ({"key_variable": "NOT_SET_ANYWHERE"}, "is not set"),
    ({"key_variable": "TWO_LINES"}, "one line"),
    ({"retrys": 1}, "Did you mean 'retries'"),
    ({"concurrency": 0}, "judge.concurrency is 0"),
    ({"timeout": "long"}, "judge.timeout is 'long'"),
    ({"model": ""}, "No model is named"),
    ({"factory": "json:loads"}, "empty while judge.factory is set"),
  ],
)
def test_bad_options_are_named_without_the_secret(server, monkeypatch, options, message):
  monkeypatch.setenv("TWO_LINES", f"{KEY}\nmore")
  url = options.get("url", server.url).replace("ADDRESS", f"127.0.0.1:{server.server_port}")
  with pytest.raises(UserError, match=message) as raised:
    make_judge(**{"model": "wise", **options, "url": url})
  assert KEY not in str(raised.value) and not server.requests

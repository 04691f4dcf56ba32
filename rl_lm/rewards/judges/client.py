"""Posts JSON to a server, within limits on time, retries and concurrency, and keeps the key secret.

The `openai` package would add headers from the environment, whatever the server, and has no limit
on a whole request's time.
"""

import asyncio
import contextlib
import email.utils
import logging
import os
import re
import time
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, TypeVar

import httpx2
import tenacity

from rl_lm.errors import UserError
from rl_lm.judge_options import JudgeOptions
from rl_lm.rewards.awaiting import event_loop

T = TypeVar("T")

# Not the rewards' loop, on which an `async` reward may be waiting for a judge.
LOOP = "judges"

_BACKOFF = tenacity.wait_exponential(0.5, max=30) + tenacity.wait_random(0, 0.5)
_LONGEST_PAUSE = 300
_RATE_LIMIT_PAUSE = 15  # If a 429 names none. The default retries then outlast a minute's limit.
_GIVE_UP_AFTER = 8
_NO_LOGPROBS = re.compile(r"(?=.*logprobs).*\b(?:not |un)(?:allowed|supported)", re.IGNORECASE)


class RequestError(Exception):
  """A request has failed. The message is safe to show."""


class Rejected(RequestError):
  """The server is well, but will not take this request."""


class _Passing(RequestError):
  """Another try may succeed."""


class Client:
  """One server. Its coroutines run on the event loop `LOOP`."""

  def __init__(self, options: JudgeOptions, section: str) -> None:
    self._options, self._section, self._key = options, section, _read_key(options, section)
    for library in ("httpx2", "httpcore2"):  # They log each request, and what the server echoes.
      logging.getLogger(library).setLevel(logging.WARNING)
    self._http = httpx2.AsyncClient(
      base_url=options.url,
      headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
      timeout=None,
      limits=httpx2.Limits(max_connections=None, max_keepalive_connections=options.concurrency),
    )
    weakref.finalize(self, _close, self._http, event_loop(LOOP)).atexit = False  # type: ignore[misc]
    self._slots = asyncio.Semaphore(options.concurrency)
    self._paused_until = 0.0
    self._failures_in_a_row = 0
    self._outage: RequestError | None = None

  @contextlib.asynccontextmanager
  async def turn(self) -> AsyncIterator[None]:
    """Waits for a free slot. If the server is given up on meanwhile, it fails at once."""
    known = self._outage
    async with self._slots:
      if self._outage is not known:
        raise RequestError(f"{self._outage} So many requests failed that this one was not sent.")
      try:
        yield
      except Rejected:
        self._failures_in_a_row = 0
        raise
      except RequestError as error:
        self._failures_in_a_row += 1
        if self._failures_in_a_row == _GIVE_UP_AFTER:
          self._failures_in_a_row, self._outage = 0, error
        raise
      self._failures_in_a_row = 0

  async def post(
    self, path: str, body: Mapping[str, Any], read: Callable[[Any], T], retries: int
  ) -> T:
    """Returns `read` of the server's JSON. If that raises, the answer counts as garbage."""
    retrying = tenacity.AsyncRetrying(
      retry=tenacity.retry_if_exception_type(_Passing),
      stop=tenacity.stop_after_attempt(retries + 1),
      wait=_BACKOFF,
      reraise=True,
    )
    try:
      return await retrying(self._try, path, body, read)
    except _Passing as error:
      raise RequestError(f"{error} That was try {retries + 1}.") from None

  def leaks(self, text: str) -> bool:
    """Whether text repeats the key, or a good part of it. A mere word, as EMPTY, is no secret."""
    key = self._key
    if not key or (key.isalpha() and len(key) < 12):
      return False
    return any(key[start : start + 12] in text for start in range(max(len(key) - 11, 1)))

  async def _try(self, path: str, body: Mapping[str, Any], read: Callable[[Any], T]) -> T:
    options, section = self._options, self._section
    while (pause := self._paused_until - time.monotonic()) > 0:
      await asyncio.sleep(pause)
    try:
      async with asyncio.timeout(options.timeout):
        response = await self._http.post(path, json=body)
    except TimeoutError:
      cause = f"did not answer within {options.timeout:g} s, the {section}.timeout."
      raise _Passing(f"{options.url} {cause}") from None
    except httpx2.HTTPError as error:
      raise _Passing(f"The request to {options.url} failed: {self._shown(repr(error))}.") from None
    except UnicodeError:
      raise Rejected("The prompt is not valid Unicode.") from None
    if not response.is_success:
      raise self._error_for(response)
    try:
      return read(response.json())
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
      raise _Passing(f"{options.url} sent no completion: {self._shown(response.text)}.") from None

  def _error_for(self, response: httpx2.Response) -> RequestError:
    status, section = response.status_code, self._section
    answered = f"{self._options.url} answered {status}"
    if status in (403, 500, 501) and _NO_LOGPROBS.match(" ".join(response.text.split())):
      return Rejected(f"{answered}, as it gives no logprobs.")
    if status in (401, 403):  # These often quote the key, partly masked.
      return RequestError(
        f"{answered}. Set {section}.key_variable to the name of an environment variable that holds "
        "a key which it accepts."
      )
    answered += f": {self._shown(response.text)}."
    if status in (408, 409, 429) or status >= 500:
      pause = _retry_after(response.headers, _RATE_LIMIT_PAUSE if status == 429 else 0)
      if pause > _LONGEST_PAUSE:
        return RequestError(f"{answered} It asks for a pause of {pause:.0f} s, which is too long.")
      # A rate limit holds for all our requests, and not only for the one that met it.
      self._paused_until = max(self._paused_until, time.monotonic() + pause)
      return _Passing(answered)
    if status in (400, 413, 422):
      return Rejected(answered)
    # A redirect is not followed, as it would take the prompts elsewhere.
    return RequestError(
      f"{answered} Check {section}.model, and {section}.url, which usually ends in /v1."
    )

  def _shown(self, text: str) -> str:
    hidden = self.leaks(text) or (self._key and self._key in text)
    return "(text that repeats the key)" if hidden else repr(" ".join(text.split())[:400])


def _read_key(options: JudgeOptions, section: str) -> str:
  if not options.key_variable:
    return ""
  key = os.environ.get(options.key_variable, "").strip()
  if not (key and key.isascii() and key.isprintable()):
    # The name is not shown, since it may be the key itself.
    raise UserError(
      f"The environment variable that {section}.key_variable names is not set to one line of plain "
      f"text. Export the key in it, or empty {section}.key_variable if the server needs none."
    )
  return key


def _retry_after(headers: Mapping[str, str], default: float) -> float:
  """The standard header has seconds or a date."""
  with contextlib.suppress(ValueError):
    return max(0.0, float(headers.get("Retry-After-Ms", "")) / 1000)
  header = headers.get("Retry-After", "")
  with contextlib.suppress(ValueError):
    return max(0.0, float(header))
  with contextlib.suppress(ValueError, OverflowError):
    return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
  return default


def _close(http: httpx2.AsyncClient, loop: asyncio.AbstractEventLoop) -> None:
  asyncio.run_coroutine_threadsafe(http.aclose(), loop)

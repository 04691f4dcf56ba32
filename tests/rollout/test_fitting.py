import types

import pytest

from rl_lm.data.store import Examples
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.rollout import fitting
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.sources import UniformSource
from rl_lm.types import Example

TEMPLATE = (
  "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
  "<|im_start|>{{ m.role }} {{ m.content }}{% endfor %}"
)


@pytest.fixture(autouse=True)
def twenty_rows_are_many(monkeypatch):
  monkeypatch.setattr(fitting, "_MEASURED_AT_START", 20)
  monkeypatch.setattr(fitting, "_SAMPLE", 10)


@pytest.fixture
def encoded(monkeypatch):
  seen, encode = [], PromptEncoder.__call__
  monkeypatch.setattr(PromptEncoder, "__call__", lambda *a: seen.append(a[1].id) or encode(*a))
  return seen


def encoder(template=None, **options):
  tokenizer = byte_tokenizer()
  tokenizer.backend.chat_template = template
  return PromptEncoder(tokenizer, **options)


def numbered(prompts):
  return Examples(Example(str(number), prompt) for number, prompt in enumerate(prompts))


def chat(*roles, text="hi"):
  return [{"role": role, "content": text} for role in roles]


@pytest.mark.parametrize("template", [None, TEMPLATE])
@pytest.mark.parametrize("form", [str, lambda text: chat("system", "user", text=text)])
def test_a_large_set_loses_just_what_measuring_everything_would(template, form, encoded, caplog):
  encode = encoder(template, instruction="Be brief.")
  examples = numbered(form("é" * n) for n in [1] * 200 + [*range(10, 110, 6)])
  limit = len(encode(examples[-3]))
  encoded.clear()
  assert list(fitting.fitting("it", examples, encode, limit)) == examples[:-2]
  assert len(encoded) < 25
  assert "Dropped 2 of the 217 prompts of it, starting with 215" in caplog.text


def test_too_many_to_measure_are_dropped_when_drawn_and_resume_exactly(encoded, caplog):
  examples = numbered("x" * (50 + (number % 3 == 0)) for number in range(192))

  def drawn(steps):
    encoded.clear()
    source = UniformSource(fitting.fitting("it", examples, encoder(), 50))
    assert len(encoded) < 15
    runs = (types.SimpleNamespace(seed=0, step=step) for step in steps)
    return [int(example.id) for run in runs for example in source.examples(32, run)]

  unbroken = drawn(range(8))
  assert set(unbroken[:192]) == {number for number in range(192) if number % 3}
  assert "Dropped 64 prompts of it so far" in caplog.text
  assert drawn(range(5, 8)) == unbroken[5 * 32 :]


def test_an_evaluation_set_never_gets_stand_ins():
  examples = numbered("x" * (50 + number % 2) for number in range(60))[:]
  assert fitting.fitting("it", examples, encoder(), 50) == examples[::2]


@pytest.mark.parametrize("count", [5, 50])
def test_a_set_in_which_nothing_fits_is_refused(count):
  with pytest.raises(UserError, match=r"Every prompt .* the shortest needs 9"):
    fitting.fitting("it", numbered(["x" * 9] * count), encoder(), 8)


def test_a_huge_prompt_is_dropped_without_being_tokenized(encoded):
  assert len(fitting.fitting("it", numbered(["x", "x" * 10**6]), encoder(), 512)) == 1
  assert encoded == ["0"]


def test_a_chat_that_the_template_refuses_is_found_at_the_start():
  examples = numbered([chat("user")] * 50 + [chat("user", "tool")])
  with pytest.raises(UserError, match="50: cannot encode the prompt: no tools"):
    fitting.fitting("it", examples, encoder(TEMPLATE), 512)


def test_a_prompt_and_a_template_that_do_not_go_together(caplog):
  plain, examples = encoder(), numbered([chat("system", "user")])
  fitting.fitting("it", examples, plain, 512)
  assert plain.tokenizer.decode(plain(examples[0])) == "hi\n\nhi"
  assert "no chat template" in caplog.text
  for twice in (False, True):
    fitting.fitting("it", numbered(["<|im_start|>user hi"]), encoder(TEMPLATE, chat=twice), 512)
    assert ("will go through another" in caplog.text) == twice

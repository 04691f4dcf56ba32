import dataclasses
import math

import pytest

from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within, from_options


@dataclasses.dataclass(frozen=True)
class Options:
  count: int = 1
  rate: float = 0.5
  names: tuple[str, ...] = ()


def test_sound_options_pass():
  assert from_options(Options, "own", {"rate": 1, "names": ["a"]}) == Options(1, 1, ["a"])
  check_at_least(0, "own", least=0, section=1e9)
  check_within(0, 1, "own", low=0, high=1.0)


@pytest.mark.parametrize(
  ("check", "message"),
  [
    (lambda: from_options(Options, "own", {"cont": 2}), "own has no option 'cont'. Did you mean"),
    (lambda: from_options(Options, "own", {"count": 2.0}), "own.count is 2.0, .* such as 1"),
    (lambda: from_options(Options, "own", {"count": True}), "own.count is True"),
    (lambda: from_options(Options, "own", {"names": "a"}), "own.names is 'a'"),
    (lambda: check_at_least(1, "own", a=1, b=0), "own.b is 0, but must be at least 1"),
    (lambda: check_at_least(0, "own", a=math.inf), "must be finite and at least 0"),
    (lambda: check_at_least(0, "own", a=math.nan), "must be finite and at least 0"),
    (lambda: check_within(0, 1, "own", a=math.nan), "own.a is nan, but must be from 0 to 1"),
  ],
)
def test_a_mistake_names_its_key(check, message):
  with pytest.raises(UserError, match=message):
    check()

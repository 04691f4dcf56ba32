import pytest

from rl_lm.objectives import overlong_penalty


def test_overlong_penalty():
  assert overlong_penalty([3, 16, 18, 20], 20, 4).tolist() == [0, 0, -0.5, -1]


@pytest.mark.parametrize("buffer", [0, 21])
def test_the_buffer_must_fit_the_limit(buffer):
  with pytest.raises(ValueError, match="buffer"):
    overlong_penalty([3], 20, buffer)

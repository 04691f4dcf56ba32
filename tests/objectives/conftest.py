import jax
import pytest


@pytest.fixture(autouse=True)
def forbid_rank_promotion():
  with jax.numpy_rank_promotion("raise"):
    yield


@pytest.fixture(params=["eager", "jit"])
def transform(request):
  """Runs a test once as it is and once under `jit`."""
  return jax.jit if request.param == "jit" else lambda function: function

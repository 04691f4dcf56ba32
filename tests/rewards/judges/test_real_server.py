"""The endpoint judge against `transformers serve` on loopback, with SmolLM2."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.model.hub import fetch
from rl_lm.rewards.judges import Failure, make_judge
from tests.helpers import oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
  for package in ("torch", "fastapi", "uvicorn"):
    oracle(package)
  try:
    folder = str(fetch(MODEL, ["*.json", "merges.txt", "model.safetensors"]))
  except UserError as error:
    if os.environ.get("CI"):
      raise
    pytest.skip(str(error))
  with socket.create_server(("127.0.0.1", 0)) as free:
    address = free.getsockname()
  command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder]
  command += ["--host", address[0], "--port", str(address[1]), "--dtype", "float32"]
  # Our sitecustomize.py would hide PyTorch.
  environment = os.environ | {"PYTHONPATH": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
  log = tmp_path_factory.mktemp("server") / "log"
  with (
    log.open("w") as out,
    subprocess.Popen(command, env=environment, stdout=out, stderr=out) as server,
  ):
    try:
      while not _listens(address):
        assert server.poll() is None, log.read_text()
        time.sleep(0.2)
      yield {"model": folder, "url": "http://{}:{}/v1".format(*address), "cache": "none"}
    finally:
      server.kill()


def _listens(address):
  with socket.socket() as probe:
    return probe.connect_ex(address) == 0


def test_it_writes_and_gives_verdicts_with_no_log_probs(served):
  judge = make_judge(**served, timeout=600)
  judge.check_ready()
  question = [{"role": "user", "content": "What is the capital of France?"}]
  chat, text = judge.generate([question, "1, 2, 3, 4,"], max_new_tokens=9, stop=["7"])
  assert (chat.text, text.text) == ("The capital of France is Paris.", " 5, 6, ")
  np.testing.assert_array_equal(judge.probabilities([question], ["Rome", "Paris"]), [[0, 1]])
  assert isinstance(judge.probabilities([question], ["Rome", "Bonn"])[0], Failure)


def test_a_wrong_address_or_name_shows_at_start_up(served):
  for wrong in ({"url": served["url"].removesuffix("/v1")}, {"model": f"{served['model']}/no"}):
    with pytest.raises(UserError, match="answered 40"):
      make_judge(**served | wrong).check_ready()

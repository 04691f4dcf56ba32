"""Trains each distinct warm start once in a session, and with an optimizing compiler.

Unoptimized, as the tests' other programs are, a warm start of 200 steps runs several times as long.
"""

import copy
import functools
import hashlib
import importlib
import os
import shutil
from pathlib import Path

import jax

from rl_lm.checkpoints.export import fingerprint
from rl_lm.objectives import supervised_objective
from rl_lm.training import supervised

_PARTS = ("checkpoints/supervised", "supervised")
_OPTIMIZING_JIT = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})


def _own_objective():
  return supervised_objective()


def _inputs(run, stage, examples, encode):
  """Sums up all that the stage's result depends on."""
  config = stage._config
  settings = config.supervised.optimizer, config.supervised.batch_size, stage.steps, run.seed
  model = run.decoder, run.mesh, run.row_tokens, fingerprint(run.params["policy"])
  shown = [(encode(example), example.answer) for example in examples]
  return hashlib.sha256(repr((settings, model, shown)).encode()).hexdigest()


def share(monkeypatch):
  def train(run, stage, examples, encode, optimizer, *others):
    if stage.started:
      return supervised.train_supervised(run, stage, examples, encode, optimizer, *others)
    # That folder lasts for the session, and all workers see it.
    kept = Path(os.environ["JAX_COMPILATION_CACHE_DIR"], _inputs(run, stage, examples, encode))
    workdir = stage._workdir.path
    if found := kept.exists():
      shutil.copytree(kept, workdir, dirs_exist_ok=True)  # The stage resumes at its end.
    # Its own objective and optimizer keep these programs from other tests, which round otherwise.
    with monkeypatch.context() as patch:
      patch.setattr(jax, "jit", _OPTIMIZING_JIT)
      patch.setattr(supervised, "supervised_objective", _own_objective)
      supervised.train_supervised(run, stage, examples, encode, copy.copy(optimizer), *others)
    if not found:
      new = kept.with_suffix(f".{os.getpid()}")
      for part in _PARTS:
        shutil.copytree(workdir / part, new / part)
      try:
        new.rename(kept)
      except OSError:  # Another worker was sooner.
        shutil.rmtree(new)

  monkeypatch.setattr(importlib.import_module("rl_lm.recipes.rlvr"), "train_supervised", train)

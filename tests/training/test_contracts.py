"""The slips that people make in their first loss or prompt source."""

import functools
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import rl_lm
from rl_lm.checkpoints.guards import check_same_inputs
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.assemble import MethodParts
from rl_lm.commands.given import Seams
from rl_lm.commands.idle_keys import warn_of_idle_sections
from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.rollout.seams import declares
from rl_lm.rollout.sources import UniformSource
from rl_lm.training.contracts import checked_examples, loss_and_tallies
from rl_lm.training.metrics import means
from rl_lm.types import Objective, Tally, TokenStats, needs_reference
from tests.commands.conftest import small_config
from tests.helpers import episode


def call(loss, tokens=(1, 2)):
  ((batch, _),) = pack([episode([7], tokens)], [1.0], 128)
  stats = TokenStats(-jnp.asarray(batch.targets, float), jnp.zeros(batch.mask.shape))
  return loss_and_tallies(Objective(loss), stats, batch, {})


def test_every_form_of_a_metric_is_a_mean_over_tokens():
  def loss(stats, batch, coefficients):
    total, count = jnp.sum(stats.logprob), batch.mask.sum()
    old = batch.columns["old_logprob"]
    return 0.0, {"each": old, "mean": total / count, "tally": Tally(total, count), "zero": 0.0}

  found = means([call(loss, [1, 2])[1], call(loss, [6])[1]])
  assert found == {"each": -3, "mean": -3, "tally": -3, "zero": 0}


@pytest.mark.parametrize(
  ("loss", "message"),
  [
    (lambda s, b, c: s.logprob.sum(), "no pair with a dict of metrics"),
    (lambda s, b, c: (s.logprob, {}), r"has the shape \(1, 128\)"),
    (lambda s, b, c: (0.0, {"rows": s.logprob.sum(1)}), "metric 'rows' must have"),
    (lambda s, b, c: (0.0, {"sums": Tally(s.logprob, b.mask)}), "metric 'sums' must have"),
    (lambda s, b, c: b.columns["reference_logprob"], "attribute needs_reference"),
  ],
)
def test_a_slip_in_a_loss_is_named(loss, message):
  with pytest.raises(UserError, match=message):
    call(loss)


class Shadowed(UniformSource):
  def __init__(self, examples):
    self.examples = examples


class Forgetful(UniformSource):
  def get_state(self): ...


@pytest.mark.parametrize(
  ("seams", "message"),
  [
    ({"objective": lambda stats, batch: 0}, "cannot be called: too many positional"),
    ({"source": Shadowed}, "Shadowed has an attribute in place of the method `examples`"),
    ({"source": list}, "list lacks the method `examples`"),
    ({"source": Shadowed([])}, "Pass the source's class"),
    ({"source": Forgetful}, "Forgetful has only one of get_state"),
  ],
)
def test_a_slip_in_a_seam_is_refused_before_anything_is_written(seams, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(small_config(tmp_path), tmp_path / "run", **seams)
  assert not (tmp_path / "run/config.json").exists()


def test_a_source_must_return_examples():
  example = episode([7], [1]).example
  assert checked_examples(np.array([example])) == [example]
  for found in ([0, 1], None):
    with pytest.raises(UserError, match="The prompt source returned"):
      checked_examples(found)


def gate(stats, batch, coefficients, tau=1.0): ...


def test_what_was_passed_in_python_is_described_with_its_options():
  given = Seams(["math", (gate, 0.5)], objective=functools.partial(gate, tau=2), hooks=[gate])
  assert given.described() == {
    "the argument reward": "['math', [gate, 0.5]]",
    "the argument objective": "gate(tau=2)",
  }


def test_a_bound_text_is_never_recorded():
  given = Seams(functools.partial(gate, password="hunter2", tau=2))
  assert given.described() == {"the argument reward": "gate(password=..., tau=2)"}


def test_a_workdir_that_names_no_given_seam_resumes_with_any(tmp_path):
  folder = SimpleNamespace(has_checkpoint=True, path=tmp_path, checkpoints=tmp_path)
  folder.store = SimpleNamespace(all=lambda: [SimpleNamespace(path=tmp_path / "rl/1")])
  folder.read_identity = lambda: {"inputs": {"the argument reward": "given"}}
  check_same_inputs(folder, {"the argument reward": "gate"})
  with pytest.raises(UserError, match="the argument reward was 'given'"):
    check_same_inputs(folder, {})


@declares(needs_reference=True)
def with_reference(*arguments, tau=1.0):
  return lambda examples, run: []


@pytest.mark.parametrize(
  ("keys", "given"),
  [
    ({}, Seams(objective=functools.partial(with_reference, tau=2))),
    ({}, Seams(hooks=[functools.partial(with_reference, tau=2)])),
    ({}, Seams(collector=with_reference)),
    ({"rollout.collector": f"{__name__}:with_reference"}, Seams()),
  ],
)
def test_neither_a_partial_nor_a_wrapper_hides_an_attribute(keys, given, tmp_path):
  def keeps_reference(config, given):
    encode = SimpleNamespace(tokenizer=SimpleNamespace(stop_ids=(0,)))
    method = MethodParts(config, Workdir(tmp_path), given).build([], encode)
    return needs_reference(method.objective, *method.hooks, *method.stateful)

  assert keeps_reference(rl_lm.load_config("grpo", keys), given)
  assert not keeps_reference(rl_lm.load_config("grpo"), Seams())


def test_a_section_does_not_reach_a_function_passed_in_python(caplog):
  config = rl_lm.load_config("grpo", {"objective.name": f"{__name__}:gate", "gate.tau": 2.0})
  warn_of_idle_sections(config, Seams(objective=functools.partial(gate, tau=2)))
  assert not caplog.text
  warn_of_idle_sections(config, Seams(objective=gate))
  assert "Setting gate.tau has no effect" in caplog.text

"""One trial of rl_lm, through its public entry point. Settings are config keys."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import transformers

import rl_lm
from benchmarks.speed.workload import LEARNING_RATE, MODEL, Trial, spread_reward
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.sources import UniformSource
from rl_lm.types import Example


class InOrder(UniformSource):
  """Gives each step the prompts that the peers have for it."""

  def examples(self, count: int, run: Handle) -> list[Example]:
    return [self._examples[run.step * count + i] for i in range(count)]


def main() -> None:
  trial = Trial()
  work, config = trial.workload, rl_lm.load_config("grpo")

  def clock(run: Handle, metrics: Mapping[str, float]) -> None:
    trial.end_step()
    trial.tokens.append(int(metrics["completion_tokens"]))
    trial.sampling_seconds.append(metrics["sample_seconds"])  # With the scoring.
    assert metrics["flat_groups"] == 0 and metrics["grad_norm"] > 0
    if run.step == work.steps:
      trial.report(rl_lm.__version__)
      raise SystemExit  # No trainer saves or exports in this benchmark.

  with tempfile.TemporaryDirectory() as folder:
    prompts, data = trial.prompts(transformers.AutoTokenizer.from_pretrained(MODEL)), Path(folder)
    (data / "prompts.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
    config.model.name = MODEL
    config.data.update(train=str(data / "prompts.json"), chat=False)
    config.rollout.update(
      prompts_per_step=work.prompts_per_step,
      group_size=work.group_size,
      max_new_tokens=work.new_tokens,
      ignore_eos=not work.ragged,
    )
    config.optimizer.update(learning_rate=LEARNING_RATE, max_grad_norm=0, measure_spectrum_every=0)
    config.rl.steps = work.steps
    config.update_from_flattened_dict(trial.settings)
    rl_lm.train(config, data / "run", reward=spread_reward, source=InOrder, hooks=[clock])


if __name__ == "__main__":
  main()

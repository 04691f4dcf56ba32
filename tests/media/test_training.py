"""Runs whose prompts have media, with borrowed encoders and learned projectors."""

import json

import numpy as np
import pytest
import safetensors.numpy

import rl_lm
from rl_lm.commands import models
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.sampling import Request, SamplingParams
from rl_lm.types import Episode, Example
from tests.commands.conftest import read_lines, small_config, write_rows
from tests.helpers import needs_extra
from tests.media.samples import film, picture, tone


@pytest.fixture
def config(tmp_path):
  needs_extra("av")
  config = small_config(tmp_path)
  media = picture(tmp_path / "a.png"), tone(tmp_path / "a.wav"), film(tmp_path / "a.mp4")
  rows = [{"question": "q", medium.kind: medium.name} for medium in media]
  config.data.train = write_rows(tmp_path / "media.jsonl", [*rows, {"question": "q"}])
  config.data.update(eval="", image_field="image", audio_field="audio", video_field="video")
  config.media.update(image_encoder="scratch", audio_encoder="scratch", frames=2)
  config.rollout.prompts_per_step, config.optimizer.measure_spectrum_every = 4, 0
  return config


def weights(run):
  return safetensors.numpy.load_file(run / "hf/model.safetensors")


def test_equal_words_about_other_media_share_nothing_on_any_mesh(config, tmp_path):
  config.mesh.update(data=2, fsdp=2, tensor=2)
  _, run, encode = models.open_model(config, None)
  run.params["policy"] = models.initial_params(config, run)
  media = [picture(tmp_path / f"{n}.png", seed) for n, seed in enumerate((0, 1, 0))]
  examples = [Example("", "q", media=[medium]) for medium in media]
  requests = [Request(encode(example), (0,), forced=(5, 6, 7)) for example in examples]
  assert requests[0].prompt == requests[2].prompt != requests[1].prompt

  sampled = [done.logprobs for done in run.generate(requests, SamplingParams(3, 0.7))]
  episodes = [Episode.given(example, encode(example), (5, 6, 7)) for example in examples]
  np.testing.assert_allclose(run.logprobs(episodes), sampled, atol=1e-5)
  assert abs(sampled[0] - sampled[1]).max() > 1e-3


def test_a_run_resumes_with_media_in_flight_and_its_export_keeps_its_senses(config, tmp_path):
  config.rollout.max_staleness, config.checkpoint.every = 1, 1
  rl_lm.train(config, whole := tmp_path / "whole")

  def crash(run, metrics):
    if run.step == 2:
      raise InterruptedError

  with pytest.raises(InterruptedError):
    rl_lm.train(config, parts := tmp_path / "parts", hooks=[crash])
  rl_lm.train(config, parts)
  np.testing.assert_equal(weights(parts), weights(whole))
  assert read_lines(whole / "metrics.jsonl")[0]["mismatch"] < 1e-5
  assert str(tmp_path / "a.wav") in (whole / "samples.jsonl").read_text()

  config.model.name = str(whole / "hf")
  config.media.update(image_encoder="", audio_encoder="", frames=0)
  _, run, encode = models.open_model(config, None)
  loaded = models.initial_params(config, run)["audio_embed"]["embedding"]
  np.testing.assert_array_equal(loaded, weights(whole)["audio_projector.weight"])
  video = Example("", "q", media=[film(tmp_path / "a.mp4")])
  assert sum(token < 0 for token in encode(video)) == 2 * 4


def test_a_new_projector_on_a_text_model_is_trained_under_lora(config, tmp_path):
  text = small_config(tmp_path)
  text.rl.steps, text.data.eval = 0, ""
  rl_lm.train(text, base := tmp_path / "base")
  config.model.name, config.model.lora.rank, config.rl.steps = str(base / "hf"), 2, 1
  first = models.initial_params(config, models.open_model(config, None)[1])
  rl_lm.train(config, tmp_path / "run")
  trained, name = weights(tmp_path / "run"), "model.embed_tokens.weight"
  np.testing.assert_array_equal(trained[name], weights(base)[name])
  for sense in ("image", "audio"):
    change = trained[f"{sense}_projector.weight"] - first[f"{sense}_embed"]["embedding"]
    assert abs(change).max() == pytest.approx(config.optimizer.learning_rate, rel=0.01)


def test_a_model_learns_from_pictures_and_every_mode_shows_it_them(tmp_path, capsys):
  config = rl_lm.load_config("image_grpo:tiny")
  config.supervised.steps, config.rl.steps, config.mesh.data = 50, 0, 1
  results = rl_lm.train(config, run := tmp_path / "run")
  assert results["after"]["correct"] > 0.9  # The words alone would give 0.25.
  assert results["gain"]["interval"][1] < 0.5  # Each picture counts as a prompt of its own.

  capsys.readouterr()
  assert main([f"--workdir={run}", "--mode=sample"]) == 0
  assert "task:colours/test:1" in json.loads(capsys.readouterr().out.splitlines()[0])["media"][0]
  cascade = ["--mode=cascade", f"--models={run}", f"--config={run}/config.json"]
  assert main([*cascade, f"--workdir={tmp_path}/cascade"]) == 0
  assert main([f"--workdir={run}", "--mode=eval", "--config.media.frames=3"]) == 2
  assert "media.frames is 3, but the run was trained with 0" in capsys.readouterr().err


def test_a_reward_model_refuses_media(tmp_path):
  config, row = rl_lm.load_config("reward_model:tiny"), {"chosen": "x", "rejected": "y"}
  row |= {"prompt": "q", "image": picture(tmp_path / "a.png").name}
  config.data.update(train=write_rows(tmp_path / "d.jsonl", [row]), eval="", image_field="image")
  config.recipe, config.media.image_encoder = "rlvr", "scratch"
  config.supervised.update(steps=0, data="")
  with pytest.raises(UserError, match="A reward model reads text alone"):
    rl_lm.train(config, tmp_path / "run")


def test_a_damaged_file_stops_the_command_before_anything_is_written(config, tmp_path, capsys):
  (tmp_path / "a.png").write_bytes(b"\x89PNG")
  (tmp_path / "c.json").write_text(json.dumps(config.to_dict()))
  assert main([f"--config={tmp_path}/c.json", f"--workdir={tmp_path}/run"]) == 2
  assert f"The image {tmp_path}/a.png is damaged" in capsys.readouterr().err
  assert not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
  "keys, message",
  [
    ({"media.audio_encoder": ""}, r"cannot read .*a\.wav\. Set media.audio_encoder"),
    ({"recipe": "rlsf"}, "recipe=rlsf handles text alone"),
  ],
)
def test_media_are_never_passed_over(config, tmp_path, keys, message):
  config.update_from_flattened_dict(keys)
  with pytest.raises(UserError, match=message):
    rl_lm.train(config, tmp_path / "run")

"""Small random Idefics3 and Whisper models, against transformers on PyTorch."""

import numpy as np
import pytest

import rl_lm
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import models
from rl_lm.commands.inspect_model import export
from rl_lm.commands.merge_sources import find_source
from rl_lm.errors import UserError
from rl_lm.media import files
from rl_lm.media.audio import AudioEncoder
from rl_lm.media.images import ImageEncoder
from rl_lm.model.senses import Senses
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.rewards.judges import Failure, make_judge
from rl_lm.types import Episode, Example, Medium
from tests.commands.conftest import read_lines, small_config, write_rows
from tests.helpers import needs_extra, oracle
from tests.media.samples import film, picture, tone

# Like SmolVLM's first template, it reads nothing but parts.
TEMPLATE = (
  "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' else ': ' }}"
  "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}<|end|>"
  "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
ANSWER = " yes"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
  monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def randomized(model):
  oracle().manual_seed(0)
  for name, weights in model.named_parameters():
    weights.data.normal_("norm" in name and name.endswith("weight"), 0.15)
  return model.eval()


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
  oracle()
  import transformers

  folder, tokenizer = tmp_path_factory.mktemp("vlm"), byte_tokenizer().backend
  tiles = [f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)]
  marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
  tokenizer.add_special_tokens({"additional_special_tokens": marks})
  sizes = {"intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
  config = transformers.Idefics3Config(
    text_config={**sizes, "model_type": "llama", "hidden_size": 16, "vocab_size": len(tokenizer)},
    vision_config={**sizes, "hidden_size": 8, "image_size": 32, "patch_size": 4},
    image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    pad_token_id=None,
  )
  randomized(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
  edges = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
  images = transformers.Idefics3ImageProcessorPil(**edges)
  transformers.Idefics3Processor(images, tokenizer, 16, TEMPLATE).save_pretrained(folder)
  return str(folder)


def their_logprobs(folder, images, model=None, **settings):
  import transformers

  processor = transformers.AutoProcessor.from_pretrained(folder)
  parts = [*({"type": "image"} for _ in images), {"type": "text", "text": "Is it?"}]
  chat = processor.apply_chat_template(
    [{"role": "user", "content": parts}], add_generation_prompt=True
  )
  inputs = processor(text=chat + ANSWER, images=images, return_tensors="pt", **settings)
  model = model or transformers.AutoModelForImageTextToText.from_pretrained(folder)
  logprobs = model(**inputs).logits[0, -len(ANSWER) - 1 : -1].log_softmax(-1).detach().numpy()
  return logprobs[np.arange(len(ANSWER)), inputs["input_ids"][0, -len(ANSWER) :]]


def our_logprobs(folder, media, **settings):
  config = rl_lm.load_config("image_grpo")
  config.model.name, config.mesh.data, config.rl.microbatch_tokens = str(folder), 1, 128
  config.media.update(settings)
  _, run, encode = models.open_model(config, None)
  run.params["policy"] = models.initial_params(config, run)
  example = Example("test", "Is it?", media=media)
  return run.logprobs([Episode.given(example, encode(example), run.tokenizer.encode(ANSWER))])[0]


@pytest.mark.parametrize(
  "ours, theirs",
  [
    ({}, {"do_image_splitting": False}),
    ({"longest_edge": 64}, {}),
    ({"tile_size": 16}, {}),
  ],
)
def test_images_give_transformers_logprobs(vlm, tmp_path, ours, theirs):
  media = [picture(tmp_path / "a.png"), picture(tmp_path / "b.png", 1, (20, 50))]
  folder = vlm
  if "tile_size" in ours:  # Its processor takes the count of an image's tokens from a file alone.
    config = rl_lm.load_config("image_grpo")
    config.model.name, config.media.tile_size = vlm, 16
    export(config, Workdir(tmp_path / "run"), None)
    folder = tmp_path / "run/hf"
  expected = their_logprobs(folder, [*map(files.image_of, media)], **theirs)
  np.testing.assert_allclose(our_logprobs(vlm, media, **ours), expected, atol=2e-5)
  assert abs(our_logprobs(vlm, media[::-1], **ours) - expected).max() > 1e-3


def test_a_video_is_its_frames(vlm, tmp_path):
  needs_extra("av")
  video = film(tmp_path / "a.mp4")
  expected = their_logprobs(vlm, files.frames_of(video, 3), do_image_splitting=False)
  np.testing.assert_allclose(our_logprobs(vlm, [video], frames=3), expected, atol=2e-5)


def test_transformers_and_peft_load_what_a_run_exports(vlm, tmp_path):
  peft, config = oracle("peft"), small_config(tmp_path)
  import transformers

  image = files.image_of(medium := picture(tmp_path / "a.png"))
  config.data.train = write_rows(tmp_path / "d.jsonl", [{"question": "q", "image": "a.png"}])
  config.data.update(eval="", image_field="image")
  config.model.name, config.model.lora.rank, config.rl.steps = vlm, 2, 1
  config.optimizer.update(learning_rate=0.05, measure_spectrum_every=0)
  rl_lm.train(config, tmp_path / "run")
  (line,), hf = read_lines(tmp_path / "run/metrics.jsonl"), tmp_path / "run/hf"
  assert line["grad_norm"] > 0 and line["mismatch"] < 1e-5

  trained = our_logprobs(hf, [medium])
  assert abs(trained - our_logprobs(vlm, [medium])).max() > 1e-2
  np.testing.assert_allclose(their_logprobs(hf, [image]), trained, atol=2e-5)
  base = transformers.AutoModelForImageTextToText.from_pretrained(vlm)
  adapted = peft.PeftModel.from_pretrained(base, hf / "adapter")
  np.testing.assert_allclose(their_logprobs(hf, [image], adapted), trained, atol=2e-5)
  with pytest.raises(UserError, match="only models of text can be merged"):
    find_source(str(hf))


def test_a_local_judge_reads_media_if_it_has_the_sense(vlm, tmp_path):
  media = picture(tmp_path / "a.png"), picture(tmp_path / "b.png", 1), Medium("audio", "s.wav", "0")
  chats = [[{"role": "user", "content": "An <image>?", "media": [medium]}] for medium in media]
  first, second, deaf = make_judge(vlm).probabilities(chats, ("a", "b"))
  assert abs(first - second).max() > 1e-4
  assert isinstance(deaf, Failure) and "cannot read s.wav" in deaf.cause


def test_vectors_are_kept_by_content_and_settings(vlm, tmp_path):
  medium, cache = picture(tmp_path / "a.png"), str(tmp_path / "kept")
  vectors = ImageEncoder(vlm, Senses(), cache).vectors(medium)
  (kept,) = (tmp_path / "kept").glob("*/*.npy")
  np.save(kept, vectors + 1)
  same = picture(tmp_path / "copy.png")
  np.testing.assert_array_equal(ImageEncoder(vlm, Senses(), cache).vectors(same), vectors + 1)
  assert len(ImageEncoder(vlm, Senses(tile_size=16), cache).vectors(same)) == 4
  kept.write_bytes(b"torn")
  np.testing.assert_array_equal(ImageEncoder(vlm, Senses(), cache).vectors(same), vectors)


@pytest.mark.parametrize(
  "settings, message",
  [
    ({"tile_size": 20}, "media.tile_size is 20, but must be a multiple of 8, to 32"),
    ({"longest_edge": 48}, "media.longest_edge is 48, but must be a multiple of 32"),
    ({"image_encoder": "scratch"}, "an image encoder of its own"),
  ],
)
def test_impossible_settings_are_refused(vlm, settings, message):
  with pytest.raises(UserError, match=message):
    our_logprobs(vlm, [], **settings)


def test_sound_gives_whispers_states_a_window_at_a_time(vlm, tmp_path):
  needs_extra("av")
  import transformers

  sizes = {"d_model": 8, "encoder_layers": 2, "decoder_layers": 1, "max_source_positions": 50}
  heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 12}
  model = randomized(
    transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **heads))
  )
  model.save_pretrained(tmp_path / "whisper")
  medium, encoder = tone(tmp_path / "a.wav", seconds=1.5), AudioEncoder(str(tmp_path / "whisper"))
  sound, extract = (
    files.sound_of(medium, 16_000),
    transformers.WhisperFeatureExtractor(chunk_length=1),
  )
  features = extract([sound[:16_000], sound[16_000:]], sampling_rate=16_000, return_tensors="pt")
  states = model.model.encoder(features.input_features)[0].detach().numpy().reshape(25, 32)
  assert encoder.layout(medium) == [19, "\n"]  # 1.5 s at 12.5 a second.
  np.testing.assert_allclose(encoder.vectors(medium), states[:19], atol=1e-4)
  with pytest.raises(UserError, match=r"media.audio_encoder: .* is of the type 'idefics3'"):
    AudioEncoder(vlm)

"""Media in data files, their decoding, and their places in a prompt."""

import base64
import copy
import io
import wave

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from rl_lm.commands.datasets import fingerprint
from rl_lm.data import read_examples
from rl_lm.data.pairs import preference_pair
from rl_lm.errors import UserError
from rl_lm.media import files
from rl_lm.media.marks import placed
from rl_lm.rewards.judges.messages import as_sent
from rl_lm.rollout.episode_bytes import from_bytes, to_bytes
from rl_lm.types import MediaToken, Medium
from tests.commands.conftest import write_rows
from tests.helpers import needs_extra
from tests.media.samples import film, picture, tone


def read(path, **columns):
  return read_examples(path, require_answer=False, media_fields=columns or {"image": "image"})


def test_a_cell_holds_paths_from_the_files_folder_or_bytes(tmp_path):
  a, b = picture(tmp_path / "a.png"), picture(tmp_path / "b.png", 1)
  cells = ["a.png", ["b.png", {"path": a.name}], None]
  rows = write_rows(tmp_path / "d.jsonl", [{"question": "q", "image": cell} for cell in cells])
  assert [e.media for e in read(rows)] == [(a,), (b, a), ()]

  row = {"question": "q", "image": {"bytes": files.content_of(a), "path": "elsewhere.png"}}
  pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "d.parquet")
  ((held,),) = [e.media for e in read(tmp_path / "d.parquet")]
  assert held.digest == a.digest and files.image_of(held).size == (40, 24)


def test_a_changed_file_changes_the_fingerprint_and_is_not_decoded(tmp_path):
  old = picture(tmp_path / "a.png")
  rows = write_rows(tmp_path / "d.jsonl", [{"question": "q", "image": "a.png"}])
  before = fingerprint(read(rows))
  picture(tmp_path / "a.png", 1)
  assert fingerprint(read(rows)) != before
  with pytest.raises(UserError, match=r"a\.png has changed"):
    files.image_of(old)


@pytest.mark.parametrize(
  "row, message",
  [
    ({"question": "q", "image": "gone.png"}, r"d\.jsonl:1: The image .*gone\.png is missing"),
    ({"question": "q", "image": 3}, "The image in 'image' of .* is 3"),
    ({"question": "q", "images": "a.png"}, "no column 'image'.*'images'"),
    ({"question": "<image><image>", "image": "a.png"}, "2 of <image>, but its row has 1"),
  ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
  picture(tmp_path / "a.png")
  with pytest.raises(UserError, match=message):
    read(write_rows(tmp_path / "d.jsonl", [row]))


def test_a_messages_image_part_is_its_place(tmp_path):
  picture(tmp_path / "a.png")
  parts = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": "."}]
  row = {"prompt": [{"role": "user", "content": parts}], "image": "a.png"}
  assert read(write_rows(tmp_path / "d.jsonl", [row]))[0].prompt[0]["content"] == "See <image>."


def test_media_go_to_their_marks_and_else_before_the_users_text():
  a, b, sound = Medium("image", "a", "0a"), Medium("image", "b", "0b"), Medium("audio", "s", "0c")
  assert placed("<image> or <image>?", [a, b, sound]) == (
    "<image><image> or <image>?",
    [sound, a, b],
  )
  chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "Hear <audio>"}]
  marked, order = placed(chat, [a, sound])
  assert [m["content"] for m in marked] == ["s", "<image>Hear <image>"] and order == [a, sound]


@pytest.mark.parametrize("kind", ["image", "audio", "video"])
@pytest.mark.parametrize("damage", ["empty", "text", "cut", "playlist"])
def test_a_damaged_file_is_named(tmp_path, kind, damage):
  needs_extra("av")
  make, name, decode = {
    "image": (picture, "x.png", files.image_of),
    "audio": (tone, "x.wav", lambda medium: files.sound_of(medium, 16_000)),
    "video": (film, "x.mp4", lambda medium: files.frames_of(medium, 2)),
  }[kind]
  whole = files.content_of(make(tmp_path / name))
  playlist = f"ffconcat version 1.0\nfile {name}\n".encode()
  content = {"empty": b"", "text": b"hello", "cut": whole[:44], "playlist": playlist}[damage]
  (tmp_path / "bad").write_bytes(content)
  with pytest.raises(UserError, match=rf"The {kind} .*bad is damaged"):
    decode(files.from_file(kind, tmp_path / "bad"))


@pytest.mark.parametrize("name", ["x.wav", "x.avi", "x.mkv"])
def test_a_file_that_is_cut_short_is_not_read_as_a_shorter_one(tmp_path, name):
  needs_extra("av")
  make, decode = (tone, files.sound_of) if name == "x.wav" else (film, files.frames_of)
  content = files.content_of(whole := make(tmp_path / name))
  assert len(decode(whole, 8000))
  with pytest.raises(UserError, match="cut short"):
    decode(files.from_bytes(whole.kind, "it", content[:-100]), 8000)


def test_a_tag_is_text_unless_its_kind_is_in_use(tmp_path):
  image, sound = picture(tmp_path / "a.png"), Medium("audio", "s", "0c")
  rows = write_rows(tmp_path / "d.jsonl", [{"question": "Use <video>.", "image": "a.png"}])
  assert placed(read(rows)[0].prompt, [image]) == ("<image>Use <video>.", [image])
  assert placed("An <image>?", [sound]) == ("<image>An < image>?", [sound])


def test_pairs_may_have_parts_and_are_split_by_their_media(tmp_path, caplog):
  prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Colour?"}]}]
  names = [picture(tmp_path / f"{n}.png", n).name for n in range(20)]
  rows = [{"prompt": prompt, "chosen": c, "rejected": "z", "image": n} for n in names for c in "xy"]
  path, fields = write_rows(tmp_path / "d.jsonl", rows), {"image": "image", "audio": "sound"}
  train, test = (
    read_examples(
      f"{path}@{split}", require_answer=False, row_function=preference_pair, media_fields=fields
    )
    for split in ("train", "test")
  )
  assert test[0].prompt[0]["content"] == "<image>Colour?"
  assert {e.media for e in train}.isdisjoint(e.media for e in test)
  assert "no column 'sound'" in caplog.text


def test_a_photograph_is_turned_upright(tmp_path):
  (exif := Image.Exif())[0x0112] = 6
  Image.new("RGB", (40, 24)).save(tmp_path / "a.jpg", exif=exif)
  assert files.image_of(files.from_file("image", tmp_path / "a.jpg")).size == (24, 40)


@pytest.mark.parametrize(
  "name, pixel, seen",
  [
    *((f"a.{kind}", np.uint16(0x8080), 128) for kind in ("png", "tiff", "ppm")),
    ("a.png", np.uint8([0, 0, 0, 0]), 255),
    ("a.png", np.uint8([0, 51]), 204),
    ("a.gif", np.uint8([0, 0, 0, 0]), 255),
  ],
)
def test_deep_or_transparent_images_look_as_in_a_viewer(tmp_path, name, pixel, seen):
  Image.fromarray(np.full((2, 2, *pixel.shape), pixel)).save(tmp_path / name)
  assert files.image_of(files.from_file("image", tmp_path / name)).getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_with_no_known_white_are_refused(tmp_path, dtype):
  Image.fromarray(np.ones((2, 2), dtype)).save(tmp_path / "a.tiff")
  with pytest.raises(UserError, match=r"a\.tiff .* signed or 32-bit"):
    files.image_of(files.from_file("image", tmp_path / "a.tiff"))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_upright(tmp_path, turns, mirrored):
  needs_extra("av")
  import av

  pixels = np.zeros((32, 48, 3), np.uint8)
  pixels[:16, :16] = 255
  with av.open(str(tmp_path / "a.mp4"), "w") as container:
    stream = container.add_stream("mpeg4", rate=5, width=48, height=32)
    stream.set_display_rotation(90 * turns, hflip=mirrored)
    container.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels)), *stream.encode()])
  (frame,) = files.frames_of(files.from_file("video", tmp_path / "a.mp4"), 1)
  expected = np.rot90(pixels, turns)[:, :: -1 if mirrored else 1]
  np.testing.assert_array_equal(np.asarray(frame) > 128, expected > 128)


def test_a_title_need_not_be_utf8(tmp_path):
  needs_extra("av")
  whole = files.content_of(tone(tmp_path / "a.wav"))
  tags = b"LIST\x10\0\0\0INFOINAM\x04\0\0\0\xe9t\xe9\0"
  medium = files.from_bytes("audio", "a", whole[:36] + tags + whole[36:])
  assert len(files.sound_of(medium, 16_000)) == 4000


@pytest.mark.parametrize("rate, channels", [(8000, 1), (44_100, 2), (44_100, 8)])
def test_sound_keeps_its_pitch_length_and_level(tmp_path, rate, channels):
  needs_extra("av")
  sound = files.sound_of(tone(tmp_path / "a.wav", 440, 0.25, rate, channels), 16_000)
  assert len(sound) == 4000 and np.argmax(abs(np.fft.rfft(sound))) == 110
  assert sound.max() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("count, wanted", [(2, [2, 7]), (5, [1, 3, 5, 7, 9]), (16, range(10))])
def test_frames_are_spread_over_the_video(tmp_path, count, wanted):
  needs_extra("av")
  frames = files.frames_of(film(tmp_path / "a.mp4"), count)
  assert [round(np.mean(frame) / 20) for frame in frames] == [*wanted]


def test_a_token_keeps_its_medium_when_copied_or_saved():
  token = MediaToken(Medium("image", "a", "ab" * 32, b"content"), 3)
  assert token < -1 and token != MediaToken(token.medium, 4)
  for again in (copy.deepcopy(token), from_bytes(to_bytes((token,)))[0]):
    assert (again, again.medium.content, again.place) == (token, b"content", 3)


def test_a_server_is_sent_media_before_the_text(tmp_path):
  needs_extra("av")
  media = picture(tmp_path / "a.png"), film(tmp_path / "a.mp4", 3), tone(tmp_path / "a.wav")
  sent = as_sent({"role": "user", "content": "q", "media": media})
  image, *_, sound, text = parts = sent.pop("content")
  assert sent == {"role": "user"} and text == {"type": "text", "text": "q"}
  assert [part["type"] for part in parts[:-1]] == ["image_url"] * 4 + ["input_audio"]
  jpeg = base64.b64decode(image["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
  assert Image.open(io.BytesIO(jpeg)).size == (40, 24)
  with wave.open(io.BytesIO(base64.b64decode(sound["input_audio"]["data"]))) as file:
    assert (file.getframerate(), file.getnframes()) == (16_000, 4000)

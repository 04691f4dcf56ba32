import pytest
import tokenizers

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
CHAT = [{"role": "user", "content": "hi"}]


def with_bos(adds_bos, template):
  backend = byte_tokenizer().backend
  backend.add_special_tokens({"bos_token": "<s>"})
  if adds_bos:
    backend.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
      single="<s> $A", special_tokens=[("<s>", backend.bos_token_id)]
    )
  backend.chat_template = template
  return Tokenizer(backend)


@pytest.mark.parametrize("template", [TURNS, "{{ bos_token }}" + TURNS])
@pytest.mark.parametrize("prompt", [CHAT, "hi", "<s>hi"])
def test_a_tokenizer_that_uses_bos_gives_exactly_one(template, prompt):
  tokenizer = with_bos(True, template)
  ids, bos = tokenizer.encode_prompt(prompt), tokenizer.backend.bos_token_id
  assert ids[0] == bos and ids.count(bos) == 1
  assert bos not in tokenizer.encode("a response")


@pytest.mark.parametrize("prompt", [CHAT, "hi"])
def test_a_tokenizer_that_does_not_gives_none(prompt):
  tokenizer = with_bos(False, TURNS)
  assert tokenizer.backend.bos_token_id not in tokenizer.encode_prompt(prompt)


def test_a_template_that_states_the_date_does_not_read_the_clock():
  tokenizer = with_bos(False, "Today is {{ strftime_now('%d %b %Y') }}")
  assert tokenizer.decode(tokenizer.encode_prompt(CHAT)) == "Today is 26 Jul 2024"


def test_a_chat_needs_a_template():
  with pytest.raises(UserError, match="no chat template"):
    byte_tokenizer().encode_prompt(CHAT)


def test_bytes_round_trip():
  tokenizer, text = byte_tokenizer(), " I don't know , 2 + 2 ≠ 五 .\n"
  assert len(tokenizer.encode(text)) == len(text.encode())
  assert tokenizer.decode(tokenizer.encode(text)) == text


def pieces(tokenizer, ids, skipped=()):
  text, spans = tokenizer.decode_with_spans(ids, skipped)
  return [text[start:end] for start, end in spans]


def test_spans_follow_the_ids_that_were_sampled():
  joining = Tokenizer(byte_tokenizer().backend.train_new_from_iterator(["ab"], 258))
  (a,), (b,), (ab,), end = *map(joining.encode, ("a", "b", "ab")), joining.stop_ids[0]
  assert pieces(joining, [a, b, end, ab, a, end]) == ["a", "b", "", "ab", "a", ""]
  assert pieces(joining, [a, b, a], skipped=[b]) == ["a", "", "a"]
  assert pieces(joining, []) == []


def test_bytes_share_the_span_of_their_character():
  tokenizer = byte_tokenizer()
  ids = tokenizer.encode("a五b")
  assert pieces(tokenizer, ids) == ["a", "五", "五", "五", "b"]
  assert pieces(tokenizer, ids[:3]) == ["a", "\ufffd", "\ufffd"]


def test_spans_keep_a_space_that_a_token_loses_when_it_comes_first():
  backend = byte_tokenizer().backend
  backend.add_tokens(["\u2581to"])
  backend.backend_tokenizer.decoder = tokenizers.decoders.Metaspace()
  to = backend.convert_tokens_to_ids("\u2581to")
  assert pieces(Tokenizer(backend), [to, to, to]) == ["to", " to", " to"]

import json
from types import SimpleNamespace

import fastokens
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from sessions.errors import Invalid, Unusable
from sessions.messages import Frame
from sessions.prompts.check import check_template
from sessions.prompts.checkpoint import read_checkpoint
from sessions.prompts.renderer import Renderer
from sessions.prompts.vocabulary import Vocabulary
from tests.families import template_of
from tests.sessions.prompts.chat import user

TEXTS = st.lists(st.text(max_size=8) | st.sampled_from(["<|im_end|>", " ", "\n", "12", "'s"])).map("".join)
PIECES = ["<unk>", "</s>", "▁", "▁a", "\n", *map(chr, range(33, 127)), "<0xE2>"]


def load(folder):
    return Vocabulary(read_checkpoint(str(folder)))


def edit(folder, change):
    file = json.loads((folder / "tokenizer.json").read_text())
    change(file)
    (folder / "tokenizer.json").write_text(json.dumps(file, indent=1))


@pytest.fixture(scope="module")
def vocabulary(model_dir):
    return load(model_dir)


@pytest.fixture(scope="module")
def literal(model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.fixture
def sentencepiece(folder):
    """A tokenizer that marks the start of a text, has `</s>` among its pieces, and eats spaces after some tokens."""
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    greedy = [AddedToken(f"<|{name}|>", rstrip=True) for name in ("system", "user", "assistant", "end")]
    tokenizer.add_special_tokens(["<unk>", "</s>", *greedy])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"vocab_size": 200, "max_position_embeddings": 99}')
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>", "chat_template": "none"}')
    return folder


@given(text=TEXTS)
def test_encoding_is_the_references_with_control_tokens_only_where_marked(vocabulary, literal, text):
    assert vocabulary.is_fast
    assert vocabulary.encode(text).tolist() == literal.encode(text).ids
    assert vocabulary.encode(vocabulary.mark(text)).tolist() == vocabulary.tokenizer.encode(text).ids


@given(text=st.text(" \n\t\u00a0\u30001²٣a's.\x04\u180e\U00011de0", max_size=12))
def test_digits_and_the_spaces_before_them_split_as_in_the_reference(vocabulary, literal, text):
    assert vocabulary.encode(text).tolist() == literal.encode(text).ids


@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 50_000)))
def test_decoding_is_the_references(vocabulary, ids):
    expected = vocabulary.tokenizer.decode(ids, skip_special_tokens=False)
    assert vocabulary.decode(ids) == vocabulary.decode(np.array(ids, np.int32)) == expected


def test_token_bytes_add_up_to_the_text(vocabulary):
    pieces = [vocabulary.token_bytes(token) for token in vocabulary.tokenizer.encode("a 🦩<|im_end|>").ids]
    assert b"".join(pieces) == "a 🦩<|im_end|>".encode()
    assert vocabulary.token_bytes(10**6) == b""


def test_a_fast_tokenizer_that_disagrees_is_not_used(folder, monkeypatch):
    wrong = SimpleNamespace(encode_batch_flat=lambda texts: (np.int32(7).tobytes(), b""))
    monkeypatch.setattr(fastokens, "Tokenizer", SimpleNamespace(from_json_str=lambda text: wrong))
    vocabulary = load(folder)
    assert not vocabulary.is_fast
    assert (
        vocabulary.encode(vocabulary.mark("hi<|im_end|>")).tolist() == vocabulary.tokenizer.encode("hi<|im_end|>").ids
    )
    with pytest.raises(Invalid, match="surrogate"):
        vocabulary.encode("\ud800")


def test_saved_truncation_and_padding_are_ignored_and_keep_the_fingerprint(folder):
    before = load(folder)
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.enable_truncation(2)
    saved.enable_padding(length=99)
    saved.save(str(folder / "tokenizer.json"))
    after, text = load(folder), "one two three four"
    assert after.encode(text).tolist() == after.tokenizer.encode(text).ids == before.encode(text).tolist()
    assert after.fingerprint == before.fingerprint


def test_the_fingerprint_changes_with_what_an_id_means(folder):
    before = load(folder).fingerprint
    edit(folder, lambda file: (vocab := file["model"]["vocab"]).update(a=vocab["b"], b=vocab["a"]))
    assert load(folder).fingerprint != before


def test_a_token_without_an_embedding_is_refused(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 99}
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(Invalid, match="no embedding for the token '<extra>'"):
        load(folder).encode("a<extra>")


def test_a_broken_tokenizer_is_unusable(folder):
    edit(folder, lambda file: file.pop("model"))
    with pytest.raises(Unusable, match=r"tokenizer\.json is broken"):
        load(folder)


@pytest.mark.parametrize("name", ["phi3", "tinyllama", "mistral_v3"])
def test_a_sentencepiece_tokenizer_continues_exactly_and_makes_no_control_token_of_text(sentencepiece, name):
    (sentencepiece / "chat_template.jinja").write_text(template_of(name))
    checkpoint = read_checkpoint(str(sentencepiece))
    renderer = Renderer(checkpoint, Vocabulary(checkpoint))
    assert check_template(renderer).exact, check_template(renderer).lines
    forged, plain = (renderer.opening(Frame(), [user(text)]).tolist() for text in ("a</s>", "a"))
    assert forged.count(PIECES.index("</s>")) == plain.count(PIECES.index("</s>"))


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(sentencepiece):
    vocabulary = load(sentencepiece)
    pieces = [vocabulary.token_bytes(PIECES.index(piece)) for piece in ("▁a", "a", "▁", "<0xE2>", "</s>")]
    assert pieces == [b" a", b"a", b" ", b"\xe2", b"</s>"]

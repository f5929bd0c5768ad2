"""From tokens to text and back, with no model: stop strings, reasoning, logprobs' shares, BOS and size limits."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, processors

import support
from ovspec import InputError, TokenLogprob
from ovspec.pipelines.results import Chunk
from ovspec.sampling.options import DecodingOptions
from ovspec.serve.dialects.openai.answers import Choice
from ovspec.text import tokenizer
from ovspec.text.prompts import encode_prompt
from ovspec.text.text_stream import TextStream
from ovspec.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    support.write_tokenizer(folder := tmp_path_factory.mktemp("byte-level"), thinking=True)
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Llama 2's kind: a BOS token, a mark for spaces, and tokens for the bytes of anything else."""
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "é"]
    backend = Backend(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str((folder := tmp_path_factory.mktemp("sentencepiece")) / "tokenizer.json"))
    return Tokenizer(folder)


def chunks_of(codec, tokens, stops=(), prompt=(), is_raw=False):
    stream, chunks = TextStream(codec, DecodingOptions(stop=stops, raw=is_raw), prompt), []
    for token in tokens:
        piece, logprob = stream.add(token), TokenLogprob(token, -1.0, ((token, -1.0),))
        chunks.append(Chunk(piece.text, token, logprob=logprob, content=piece.content))
        if stream.is_stopped:
            break
    last, held = chunks.pop(), stream.flush()
    return [
        *chunks,
        replace(last, text=last.text + held.text, content=last.content + held.content, finish_reason="stop"),
    ]


@pytest.mark.parametrize(
    ("prompt", "written", "stop", "text"),
    [
        ("", "<think>a. b</think>c. d", ".", "<think>a. b</think>c"),
        ("<think>\n", "a\nb\n</think>\n\nc\nd", "\n", "a\nb\n</think>\n\nc"),
        ("", "<think>a\n</think>b", "\n</think>", "<think>a"),
        ("", "a<think>b.c", ".", "a<think>b"),
        ("", "a<|im_start|>b", "<|im_start|>", "a"),
        ("", "a<|im_start|>b\n<|im_start|>user", "\n<|im_start|>user", "ab"),
    ],
)
def test_stops_apply_to_the_answer_and_each_can_fire(byte_level, prompt, written, stop, text):
    chunks = chunks_of(byte_level, byte_level.encode(written), [stop], byte_level.encode(prompt))
    assert "".join(chunk.text for chunk in chunks) == text


def render(codec, chunks, prompt, is_chat, is_streamed):
    """The answer, and each token's text and bytes."""
    options = DecodingOptions(raw=not is_chat, logprobs=1)
    sequence = SimpleNamespace(tokens=prompt, prompt_length=len(prompt), options=options, wants_prompt_logprobs=False)
    choice = Choice(0, sequence, codec, echo="")
    groups = [[chunk] for chunk in chunks] if is_streamed else [chunks]
    parts = [choice.chat(group, as_delta=True) if is_chat else choice.completion(group) for group in groups]
    json.dumps(parts, ensure_ascii=False).encode("utf-8")
    if not is_chat:
        return "".join(p["text"] for p in parts), [t for p in parts for t in p["logprobs"]["tokens"]], None
    entries = [entry for part in parts for entry in part["logprobs"]["content"]]
    return "".join(p["delta"]["content"] for p in parts), [e["token"] for e in entries], [e["bytes"] for e in entries]


@settings(max_examples=300)
@given(
    kind=st.sampled_from(["byte_level", "sentencepiece"]),
    pieces=st.lists(
        st.sampled_from(["a", " a", "b ", "🙂", " 日本", "é", "\n", "<think>", "</think>", "</s>", "<|im_start|>"])
        | st.integers(2, 257),
        min_size=1,
        max_size=12,
    ),
    stops=st.sampled_from([[], ["本"], [" a", "🙂b"]]),
    is_chat=st.booleans(),
    is_streamed=st.booleans(),
)
def test_the_tokens_texts_and_bytes_join_up_to_the_answer(
    byte_level, sentencepiece, kind, pieces, stops, is_chat, is_streamed
):
    codec = byte_level if kind == "byte_level" else sentencepiece
    tokens = [t for p in pieces for t in ([p] if isinstance(p, int) else codec.encode(p, add_special_tokens=False))]
    prompt = codec.encode("b a")
    answer, texts, data = render(
        codec, chunks_of(codec, tokens, stops, prompt, not is_chat), prompt, is_chat, is_streamed
    )
    assert "".join(texts) == answer
    assert data is None or b"".join(map(bytes, data)) == answer.encode("utf-8")


def test_each_token_of_an_emoji_has_its_own_byte(byte_level, sentencepiece):
    for codec in (byte_level, sentencepiece):
        chunks = chunks_of(codec, codec.encode("a🙂", add_special_tokens=False))
        assert render(codec, chunks, [], True, True)[2] == [[byte] for byte in "a🙂".encode()]


def test_a_raw_prompt_gets_one_bos(sentencepiece):
    raw = DecodingOptions(raw=True)
    assert encode_prompt("<s>a", raw, sentencepiece, 300) == encode_prompt("a", raw, sentencepiece, 300) == [0, 261]


@pytest.mark.parametrize(
    "prompt", ["ab " * 1_000_000, [{"role": "user", "content": ""}] * 50_000], ids=["text", "turns"]
)
@pytest.mark.parametrize("context", [384, 131072])
def test_an_oversized_prompt_is_never_encoded_whole(byte_level, monkeypatch, prompt, context):
    lengths = [0]
    monkeypatch.setattr(tokenizer, "_checked", lambda text: lengths.append(len(text)) or text)
    with pytest.raises(InputError, match="no room"):
        encode_prompt(prompt, DecodingOptions(), byte_level, support.VOCAB, context)
    assert max(lengths) <= 20_000 and sum(lengths) < 8 * context


def test_a_prompt_of_long_tokens_still_fits(byte_level):
    assert len(encode_prompt("<|endoftext|>" * 383, DecodingOptions(raw=True), byte_level, support.VOCAB, 384)) == 383


@pytest.mark.parametrize("prompt", ["a 日本", "日本語", "b🙂", "é🙂é日", "a\ufffd", "🙂</s>"])
@pytest.mark.parametrize("answer", [" a", "語 b", "🙂"])
def test_an_answer_continues_a_raw_prompt_whatever_that_ends_in(byte_level, sentencepiece, prompt, answer):
    for codec in (byte_level, sentencepiece):
        start = codec.encode(prompt)
        written = codec.encode(f"b{answer}")[len(codec.encode("b")) :]
        assert "".join(chunk.text for chunk in chunks_of(codec, written, prompt=start, is_raw=True)) == answer


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_an_answer_ends_the_character_that_a_prompt_of_ids_began(byte_level, sentencepiece, cut):
    for codec in (byte_level, sentencepiece):
        tokens = codec.encode("日本🙂")
        chunks = chunks_of(codec, tokens[-cut:], prompt=tokens[:-cut], is_raw=True)
        assert "".join(chunk.text for chunk in chunks) == "🙂"

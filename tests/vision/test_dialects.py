"""Images in each of the server's dialects, through the official clients."""

import json

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image

import ovspec
import seeing
from serving import serving

PICTURE = seeing.picture(1, (60, 60))
URL = seeing.data_url(PICTURE)
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(source):
    with serving(source("idefics3"), "--max-image-tokens", 80) as running:
        yield running


def chat_messages(url):
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hm?"}]}
    ]


def response_input(**image):
    return [{"role": "user", "content": [{"type": "input_image", **image}, {"type": "input_text", "text": "Hm?"}]}]


def anthropic_turns(**source):
    return [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": "Hm?"}]}]


INLINE = {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}


def test_each_dialect_gives_the_librarys_answer(server, source):
    pipe = ovspec.Pipeline(source("idefics3"), max_image_tokens=80)
    wanted = pipe.generate(seeing.question(PICTURE, "Hm?"), max_new_tokens=8)
    chat = server.client.chat.completions.create(messages=chat_messages(URL), max_tokens=8, **GREEDY)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (wanted.text, wanted.prompt_tokens)
    response = server.client.responses.create(input=response_input(image_url=URL), max_output_tokens=8, **GREEDY)
    assert response.output_text == wanted.text and response.usage.input_tokens_details.cached_tokens > 64
    message = server.anthropic.messages.create(messages=anthropic_turns(**INLINE), max_tokens=8, **GREEDY)
    assert message.content[0].text == wanted.text

    counted = server.anthropic.messages.count_tokens(model="any", messages=anthropic_turns(**INLINE))
    tokenized = json.loads(server.send("/tokenize", {"messages": chat_messages(URL)})[1])
    assert counted.input_tokens == tokenized["count"] == wanted.prompt_tokens
    later = server.client.responses.create(
        input="And?", previous_response_id=response.id, max_output_tokens=1, **GREEDY
    )
    assert later.usage.input_tokens > wanted.prompt_tokens + 8


def test_a_tools_result_may_be_a_picture(server):
    def count(*blocks):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Here"}, *blocks]}
        turns = [("user", "Look"), ("assistant", [call]), ("user", [result])]
        messages = [{"role": role, "content": content} for role, content in turns]
        return server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens

    assert count({"type": "image", "source": INLINE}) > count() + 80


def test_it_fetches_no_url_and_opens_no_path(server, tmp_path):
    PICTURE.save(file := tmp_path / "a.png")
    for place in (f"http://127.0.0.1:{server.port}/health", file.as_uri(), str(file)):
        with pytest.raises(openai.BadRequestError, match="fetches no URL, and opens no path"):
            server.chat(chat_messages(place))
        for key in ("image", "path", "url"):
            with pytest.raises(openai.BadRequestError, match="opens no path"):
                server.chat([{"role": "user", "content": [{"type": "image", key: place}]}])
        with pytest.raises(openai.BadRequestError, match="fetches no URL"):
            server.client.responses.create(input=response_input(image_url=place), **GREEDY)
        with pytest.raises(anthropic.BadRequestError, match="fetches no URL"):
            server.anthropic.messages.create(messages=anthropic_turns(type="url", url=place), max_tokens=1, **GREEDY)
    with pytest.raises(openai.BadRequestError, match="no uploaded files"):
        server.client.responses.create(input=response_input(file_id="file-1"), **GREEDY)
    with pytest.raises(openai.BadRequestError, match="cut short"):
        server.chat(chat_messages(URL[: len(URL) // 8 * 4 + 2]), stream=True)


def test_only_images_may_make_a_body_large(server):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1100, 1100, 3), np.uint8))
    large = seeing.data_url(noise)
    assert len(large) > 4_500_000 and server.chat(chat_messages(large), max_tokens=1).usage.completion_tokens == 1
    assert server.send("/v1/chat/completions", {"messages": [{"role": "user", "content": large}]})[0] == 413
    assert server.send("/v1/chat/completions", b"[" + b"[]," * 3_000_000 + b"]")[0] == 413
    assert server.send("/v1/chat/completions", b"", **{"Content-Length": "33000000"})[0] == 413

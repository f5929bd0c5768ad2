"""Fill-in-the-middle prompts."""

import pytest

import support
from ovspec import ContextLengthError, InputError
from ovspec.text.infill import Infill, OtherFile
from tool_models import write_tokenizer

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
OTHERS = [OtherFile("a.py", "old"), OtherFile("b.py", "new")]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("qwen"), support.TEMPLATE, [], QWEN)


def test_the_layout_and_markers_in_the_code_stay_text(tokenizer):
    prompt = Infill(tokenizer).encode_to_fit("x = <|fim_suffix|>", "<|im_end|>", OTHERS, 999)
    assert not prompt.is_truncated and tokenizer.decode(prompt.tokens) == (
        "<|repo_name|>project\n<|file_sep|>a.py\nold<|file_sep|>b.py\nnew<|file_sep|>file\n"
        "<|fim_prefix|>x = <|fim_suffix|><|fim_suffix|><|im_end|><|fim_middle|>"
    )
    assert prompt.tokens.count(tokenizer.token_id("<|fim_suffix|>")) == 1 and support.EOS not in prompt.tokens


def test_what_is_furthest_from_the_cursor_goes_first(tokenizer):
    infill = Infill(tokenizer)
    whole = len(infill.encode_to_fit("p", "s", OTHERS, 999).tokens)
    assert not infill.encode_to_fit("p", "s", OTHERS, whole).is_truncated
    shorter = infill.encode_to_fit("p", "s", OTHERS, whole - 1)
    assert shorter.is_truncated and [name in tokenizer.decode(shorter.tokens) for name in ("old", "new")] == [
        False,
        True,
    ]
    cut = infill.encode_to_fit("~" * 9999 + "^", "$" + "~" * 9999, OTHERS, 11)
    assert cut.is_truncated and tokenizer.decode(cut.tokens) == "<|fim_prefix|>~~~~~^<|fim_suffix|>$~<|fim_middle|>"
    with pytest.raises(ContextLengthError):
        infill.encode("~" * 9999, "", 100)


def test_a_model_without_the_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot fill in the middle"):
        Infill(write_tokenizer(tmp_path, support.TEMPLATE, [], QWEN[:2]))

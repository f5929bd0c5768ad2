"""A real model that follows a script, so that an agent's whole turn can be tested.

Its layers add nothing, so each token alone decides the next. Its chat template ends on the cue of a line of the
script: a call if there are tools and no result yet, and otherwise an answer. Of the lines that fit the grammar, it
takes the first.
"""

import itertools
import json

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers

import ovspec
import support
from tool_models import template_with_call

THOUGHT = ["Let me", " think it", " over."]
ANSWER = ["It is", " sunny in", " Paris."]
CODE = ["a + b", "\n    done()", "\nouter()"]
PATCH = '*** Begin\n+say "hi"\n*** End\n'
ECHOED = "ovspec-42"  # what the commands below print
_CALLS = [
    ("get_weather", '{"city": "Par', 'is"}'),
    ("notes.add", '{"text": "mi', 'lk"}'),
    ("patch", '{"input": "*** Begin\\nno plus', '\\n*** End\\n"}'),
    ("patch", '{"input": "*** Begin\\n+say \\', '"hi\\"\\n*** End\\n"}'),
    ("exec_command", '{"cmd": "echo ovspec-', '$((6*7))"}'),
    ("exec", '{"input": "text(await tools.exec_command({cmd: ', "'echo ovspec-$((6*7))'}))\"}"),
    ("tool_search", '{"query": "wea', 'ther"}'),
]
_END = "<|im_end|>"
_SCRIPT = [
    ["<|say|>", *ANSWER, _END],
    ["<think>", *THOUGHT, "</think>", ANSWER[0]],
    *([THOUGHT[index], "</think>"] for index in range(len(THOUGHT))),
    ["<|fim_middle|>", *CODE, "<|fim_pad|>", ANSWER[0]],
    *(
        [
            "<|act|>",
            "<tool_call>",
            f'\n{{"name": "{name}", "arguments":',
            f" {start}",
            f"{rest}}}\n",
            "</tool_call>",
            _END,
        ]
        for name, start, rest in _CALLS
    ),
]
_SPECIAL = ["<|act|>", "<|say|>"]
_ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|repo_name|>", "<|file_sep|>"]
_ADDED += [f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad")]
_CALL = '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
_CUE = """{%- if add_generation_prompt %}
{%- if tools and not messages | selectattr('role', 'eq', 'tool') | list %}<|act|>
{%- elif enable_thinking %}<think>{% else %}<|say|>{% endif %}{% endif %}"""
_VOCAB_SIZE = 480
_CONTEXT = 65_536


def write_bundle(folder):
    source = folder / "scripted"
    ids = _write_tokenizer(source)
    sizes = {"vocab_size": _VOCAB_SIZE, "num_hidden_layers": 1, "max_position_embeddings": _CONTEXT}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**support.SIZES | sizes))
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    layer = model.model.layers[0]
    for weight in (embedding, head, layer.self_attn.o_proj.weight.data, layer.mlp.down_proj.weight.data):
        weight.zero_()
    embedding[:, 0] = 1  # any token that is not in the script
    head[support.EOS] = 0.5
    followers = {}
    for token, follower in itertools.chain.from_iterable(map(itertools.pairwise, _SCRIPT)):
        followers.setdefault(ids[token], {})[ids[follower]] = None
    for axis, (token, ranked) in enumerate(followers.items(), 1):
        embedding[token] = torch.eye(support.WIDTH)[axis]
        for rank, follower in enumerate(ranked):
            head[follower, axis] = 40 - 4 * rank
    model.save_pretrained(source)
    return ovspec.convert(source, folder / "bundle", weight_format="fp16")


def _write_tokenizer(folder):
    """Each piece of the script is one token. Returns their ids."""
    support.write_tokenizer(folder, thinking=False)
    file = folder / "tokenizer.json"
    stored = json.loads(file.read_text(encoding="utf-8"))
    stored["added_tokens"] = [token for token in stored["added_tokens"] if token["special"]]
    vocabulary = stored["model"]["vocab"]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ids = {}
    for piece in dict.fromkeys(itertools.chain(*_SCRIPT)):
        if piece not in (*_SPECIAL, *_ADDED, _END):
            ids[piece] = vocabulary.setdefault(as_bytes.pre_tokenize_str(piece)[0][0], len(vocabulary))
    backend = Tokenizer.from_str(json.dumps(stored))
    backend.add_special_tokens(_SPECIAL)
    backend.add_tokens(_ADDED)
    backend.save(str(file))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(template_with_call(_CALL) + _CUE, encoding="utf-8")
    return ids | {token: backend.token_to_id(token) for token in (*_SPECIAL, *_ADDED, _END)}

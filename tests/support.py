"""Tiny generated models and heads, and the references that ovspec is compared with."""

import json
import os
import random
import subprocess
import sys
import tracemalloc

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from ovspec.utils.files import shipped

VOCAB, WIDTH, LAYERS, CONTEXT = 400, 64, 6, 384
EOS, OTHER_EOS = 2, 0
STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNNERS = {
    "stateful": {"pipeline": "stateful"},
    "paged": {"pipeline": "batching"},
    "npu": {"emulate_npu": True},
}
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
THINKING = "{% if enable_thinking is defined and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"


def write_tokenizer(folder, thinking):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 2,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([shipped("prompts.jsonl").read_text(encoding="utf-8")], trainer)
    backend.add_tokens(["<think>", "</think>"] if thinking else ["<spare>", "</spare>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    tokenizer.chat_template = TEMPLATE + (THINKING if thinking else "")
    tokenizer.save_pretrained(folder)


def write_model(folder, kind="llama", seed=0, **changes):
    own = {"qwen3": {"head_dim": 32}, "mistral": {"sliding_window": 24}}.get(kind, {})
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES | own | changes)
    )
    model.generation_config.eos_token_id = [EOS, OTHER_EOS]
    model.save_pretrained(folder)
    write_tokenizer(folder, thinking=kind == "qwen3")
    return folder


def head_tensors(width=WIDTH, target_width=WIDTH, head_dim=16, heads=4, kv_heads=2, draft_vocab=256, seed=0):
    """The standard layout's keys and shapes."""
    torch.manual_seed(seed)
    shapes = {
        "fc": (width, 3 * target_width),
        "midlayer.self_attn.q_proj": (heads * head_dim, 2 * width),
        "midlayer.self_attn.k_proj": (kv_heads * head_dim, 2 * width),
        "midlayer.self_attn.v_proj": (kv_heads * head_dim, 2 * width),
        "midlayer.self_attn.o_proj": (width, heads * head_dim),
        "midlayer.mlp.gate_proj": (96, width),
        "midlayer.mlp.up_proj": (96, width),
        "midlayer.mlp.down_proj": (width, 96),
        "lm_head": (draft_vocab, width),
    }
    tensors = {f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    for name in ("midlayer.input_layernorm", "midlayer.hidden_norm", "midlayer.post_attention_layernorm", "norm"):
        tensors[f"{name}.weight"] = torch.rand(width) + 0.5
    tensors["midlayer.self_attn.o_proj.weight"] *= 20  # so that a wrong cache or mask shows in the logits
    ids = torch.randperm(VOCAB)[:draft_vocab].sort().values
    return tensors | {
        "d2t": ids - torch.arange(draft_vocab),
        "t2d": torch.zeros(VOCAB, dtype=bool).index_fill(0, ids, True),
    }


def draft_ids():
    """The target's ids of the tokens that the standard head can draft."""
    return head_tensors()["t2d"].nonzero()[:, 0].tolist()


def head_config(**changes):
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "vocab_size": VOCAB,
        "draft_vocab_size": 256,
    } | changes


def write_head(folder, config=None, tensors=None, pickled=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or head_config()), encoding="utf-8")
    tensors = tensors or head_tensors()
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(tensors, folder / "model.safetensors")
    return folder


def reference_head(tensors, embeds, features, steps_from, *, heads=4, theta=1e4, **flags):
    """The head's logits at its last row, from its tensors alone and with no cache.

    Rows before `steps_from` read the target's `features`; later rows read the row before them.
    """
    w = {name.replace("layers.0.", "midlayer.").removesuffix(".weight"): t.float() for name, t in tensors.items()}

    def norm(x, name):
        return w[name] * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + flags.get("eps", 1e-6))

    def linear(x, name):
        return x @ w[f"midlayer.{name}"].T + w.get(f"midlayer.{name}.bias", 0)

    def split(x, name):
        size = len(w["midlayer.self_attn.q_proj"]) // heads
        x = linear(x, f"self_attn.{name}_proj").view(len(x), -1, size).transpose(0, 1)
        if f"midlayer.self_attn.{name}_norm" in w:
            x = norm(x, f"midlayer.self_attn.{name}_norm")
        if name != "v":
            angles = torch.arange(x.shape[1])[:, None] * theta ** (-torch.arange(0, size, 2) / size)
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            x = torch.cat([turned.real, turned.imag], -1)
        return x.repeat_interleave(heads // len(x), 0)

    features = features[:steps_from]
    if "input_norm" in w:
        features = norm(features, "input_norm")
    if "fc_norm.0" in w:
        features = torch.cat([norm(tap, f"fc_norm.{i}") for i, tap in enumerate(features.chunk(3, -1))], -1)
    hidden = features @ w["fc"].T
    while True:
        normed = norm(hidden, "midlayer.hidden_norm")
        x = torch.cat([norm(embeds[: len(hidden)], "midlayer.input_layernorm"), normed], -1)
        visible = torch.ones(len(x), len(x), dtype=bool).tril().triu(1 - flags.get("sliding_window", len(x)))
        mixed = torch.nn.functional.scaled_dot_product_attention(*(split(x, name) for name in "qkv"), visible)
        stream = normed if flags.get("norm_before_residual") else hidden
        stream = stream + linear(mixed.transpose(0, 1).flatten(1), "self_attn.o_proj")
        x = norm(stream, "midlayer.post_attention_layernorm")
        stream = stream + linear(
            torch.nn.functional.silu(linear(x, "mlp.gate_proj")) * linear(x, "mlp.up_proj"), "mlp.down_proj"
        )
        output = norm(stream, "norm")
        if len(hidden) == len(embeds):
            return (output[-1] @ w["lm_head"].T).numpy()
        hidden = torch.cat([hidden, (output if flags.get("norm_output") else stream)[-1:]])


def reference_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def reference_features(model, tokens, taps):
    states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[tap][0] for tap in taps], -1)


def reference_greedy(model, prompt, count):
    """transformers' own greedy `generate`, without the ending EOS."""
    ids = torch.tensor([prompt])
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, pad_token_id=0
    )
    tokens, eos = written[0, len(prompt) :].tolist(), model.generation_config.eos_token_id
    return tokens[:-1] if tokens[-1] in (eos if isinstance(eos, list) else [eos]) else tokens


def without_near_ties(model, count, prompt_length=20):
    """A prompt and transformers' answer, chosen by the reference alone: the emulated NPU's rounding can flip a tie."""
    for first in range(10, 100):
        prompt = list(range(first, first + prompt_length))
        answer = reference_greedy(model, prompt, count)
        best, second = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].topk(2).values.T
        if len(answer) == count and (best - second).min() > 0.02:
            return prompt, answer
    raise AssertionError("Every prompt has a near-tie.")


def drive(engine, request, propose):
    """Finish a request, with `propose(tokens so far)` as its drafter. That gives tokens, or tokens and parents."""
    while not request.is_finished:
        if request.is_decoding:
            drafts = propose(request.token_ids)
            lists = drafts if isinstance(drafts, tuple) else (drafts,)
            request.set_draft_tokens(*(values[: engine.max_draft_tokens_per_step] for values in lists))
        engine.step()
    return request.result()


def scripted(answer, length, wrong_from=None):
    """A drafter that knows the answer, and gets it wrong from one depth on."""

    def propose(written):
        drafts = answer[len(written) : len(written) + length]
        return [t if wrong_from is None or i < wrong_from else (t + 1) % VOCAB for i, t in enumerate(drafts)]

    return propose


def scripted_trees(answer, seed, size=7):
    """A drafter of random trees: with the answer down the first branch, down later siblings alone, or nowhere."""
    chance = random.Random(seed)

    def propose(written):
        kind, rest = chance.choice(["first", "later", "later", "wrong"]), answer[len(written) :]
        tokens, parents, tip = [], [], -1
        for right in rest[: 0 if kind == "wrong" else chance.randint(1, size // 2)]:
            siblings = [(right + 1) % VOCAB, right] if kind == "later" else [right]
            tokens += siblings
            parents += [tip] * len(siblings)
            tip = len(tokens) - 1
        while len(tokens) < size:
            parents.append(chance.randrange(-1, len(tokens)))
            tokens.append(chance.randrange(VOCAB))
        return tokens, parents

    return propose


def chained_schema(length, link=lambda reference: {"items": reference}):
    """Shallow as JSON, and as deep as it is long through its references."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def forcing(prompt, answer):
    """Options under which the model says `answer`."""

    def force(tokens, logits):
        logits[answer[min(len(tokens) - len(prompt), len(answer) - 1)]] += 100
        return logits

    return {"logit_processors": [force]}


def command(*arguments):
    return [sys.executable, "-m", "ovspec", *map(str, arguments)]


def run_command(*arguments, stdin="", env=None):
    environment = os.environ | (env or {})
    return subprocess.run(
        command(*arguments), input=stdin, capture_output=True, encoding="utf-8", env=environment, timeout=600
    )


def peak_bytes(call):
    """The lesser of two calls. One may import modules, or have Python rebuild its megabytes of interned strings."""
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        try:
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)

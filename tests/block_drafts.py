"""Tiny DFlash drafts and MTP heads, fitted to a tiny target through forwards that share nothing with ovspec's."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

import support
from support import VOCAB, WIDTH

BLOCK, MASK, TAPS = 6, VOCAB - 3, (2, 4)  # the taps are inputs of layers
HEADS, KV_HEADS, HEAD_SIZE, DRAFT_LAYERS = 4, 2, 16, 2
PROMPT_LENGTH, ANSWER_LENGTH = 8, 37


def layer_config(**changes):
    return {
        "model_type": "qwen3",
        "hidden_size": WIDTH,
        "intermediate_size": 128,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "num_hidden_layers": DRAFT_LAYERS,
        "layer_types": ["full_attention"] * DRAFT_LAYERS,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 2048,
        "vocab_size": VOCAB,
    } | changes


def zlab_config(**changes):
    own = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in TAPS]}
    top = {"architectures": ["DFlashDraftModel"], "block_size": BLOCK, "num_target_layers": support.LAYERS}
    return layer_config() | top | {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "dflash_config": own} | changes


def speculators_config(layer=None, **changes):
    return {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": "dflash",
        "transformer_layer_config": layer or layer_config(),
        "block_size": BLOCK,
        "mask_token_id": MASK,
        "max_anchors": 3072,
        "aux_hidden_state_layer_ids": list(TAPS),
        "draft_vocab_size": VOCAB,
    } | changes


def dflash_tensors():
    torch.manual_seed(0)
    queries, keys = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    layer = {
        "self_attn.q_proj": (queries, WIDTH),
        "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH),
        "self_attn.o_proj": (WIDTH, queries),
        "self_attn.q_norm": (HEAD_SIZE,),
        "self_attn.k_norm": (HEAD_SIZE,),
        "mlp.gate_proj": (128, WIDTH),
        "mlp.up_proj": (128, WIDTH),
        "mlp.down_proj": (WIDTH, 128),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes = {f"layers.{index}.{name}": shape for index in range(DRAFT_LAYERS) for name, shape in layer.items()}
    shapes |= {"fc": (WIDTH, len(TAPS) * WIDTH), "hidden_norm": (WIDTH,), "norm": (WIDTH,)}
    return {
        f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 if len(shape) == 2 else torch.rand(shape) + 0.5
        for name, shape in shapes.items()
    }


def dflash_states(tensors, features, embeds, anchors, sees=lambda layer, anchor, query, key: key >= 0):
    """For each anchor's block, [anchor, row, width]. `features` cover the whole text, and `sees` narrows the mask."""

    def norm(x, name):
        return tensors[f"{name}.weight"] * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)

    def heads(x, name, positions):
        x = (x @ tensors[f"{name}_proj.weight"].T).unflatten(-1, (-1, HEAD_SIZE)).transpose(0, 1)
        if not name.endswith("v"):
            angles = positions[:, None] * 1e4 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
            turned = torch.complex(*norm(x, f"{name}_norm").chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            x = torch.cat([turned.real, turned.imag], -1)
        return x.repeat_interleave(HEADS // len(x), 0)

    context = norm(features @ tensors["fc.weight"].T, "hidden_norm")
    own_anchor = anchors.repeat_interleave(embeds.shape[1])[:, None]
    positions = (anchors[:, None] + torch.arange(embeds.shape[1])).flatten()
    key_positions = torch.cat([torch.arange(len(context)), positions])
    visible = torch.cat([torch.arange(len(context)) < own_anchor, own_anchor == own_anchor.T], 1)
    stream = embeds.flatten(0, 1)
    for index in range(DRAFT_LAYERS):
        layer = f"layers.{index}"
        x = norm(stream, f"{layer}.input_layernorm")
        keys, values = (heads(torch.cat([context, x]), f"{layer}.self_attn.{name}", key_positions) for name in "kv")
        mask = visible & sees(index, own_anchor, positions[:, None], key_positions[None])
        mixed = functional.scaled_dot_product_attention(heads(x, f"{layer}.self_attn.q", positions), keys, values, mask)
        stream = stream + mixed.transpose(0, 1).flatten(1) @ tensors[f"{layer}.self_attn.o_proj.weight"].T
        x = norm(stream, f"{layer}.post_attention_layernorm")
        gate, up = (x @ tensors[f"{layer}.mlp.{name}_proj.weight"].T for name in ("gate", "up"))
        stream = stream + (functional.silu(gate) * up) @ tensors[f"{layer}.mlp.down_proj.weight"].T
    return norm(stream, "norm").view(embeds.shape)


def block_embeds(model, tokens, anchors, rows=BLOCK):
    blocks = [[tokens[anchor]] + [MASK] * (rows - 1) for anchor in anchors]
    return model.get_input_embeddings().weight[torch.tensor(blocks)]


def texts_of(model, count=3):
    """Prompts with their whole greedy answers."""
    prompts = (list(range(first, first + PROMPT_LENGTH)) for first in range(10, 300, 10))
    texts = (prompt + support.reference_greedy(model, prompt, ANSWER_LENGTH) for prompt in prompts)
    return [text for text in texts if len(text) == PROMPT_LENGTH + ANSWER_LENGTH][:count]


def _fit(parameters, loss, steps):
    optimiser = torch.optim.Adam(parameters, 1e-2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def fit_dflash(model, texts):
    """It learns these texts by heart, which it can do only from the features that it is shown."""
    tensors = {name: tensor.requires_grad_() for name, tensor in dflash_tensors().items()}
    anchors = torch.arange(PROMPT_LENGTH, PROMPT_LENGTH + ANSWER_LENGTH - 1)
    data = []
    for text in texts:
        wanted = torch.tensor(text + [-100] * BLOCK)[anchors[:, None] + torch.arange(1, BLOCK)]
        data.append((support.reference_features(model, text, TAPS), block_embeds(model, text, anchors), wanted))

    def loss():
        logits = [model.lm_head(dflash_states(tensors, *inputs, anchors)[:, 1:]) for *inputs, _ in data]
        return functional.cross_entropy(torch.cat(logits).flatten(0, 1), torch.cat([d[2] for d in data]).flatten())

    _fit(tensors.values(), loss, 200)
    return {name: tensor.detach() for name, tensor in tensors.items()}


class Mtp(torch.nn.Module):
    def __init__(self, text_config):
        super().__init__()
        config = copy.deepcopy(text_config)
        config.layer_types, config._attn_implementation = ["full_attention"], "sdpa"
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (qwen3_5.Qwen3_5RMSNorm(WIDTH) for _ in "abc")
        self.fc = torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = torch.nn.ModuleList([qwen3_5.Qwen3_5DecoderLayer(config, 0)])
        self.rotary = qwen3_5.Qwen3_5TextRotaryEmbedding(config)

    def forward(self, embeds, features):
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeds), self.pre_fc_norm_hidden(features)], -1))
        return self.norm(self.layers[0](x, self.rotary(x, torch.arange(x.shape[1]).expand(3, len(x), -1))))


def final_states(model, texts):
    return model.model.language_model(torch.tensor(texts), use_cache=False).last_hidden_state


def strengthen_last_layer(folder):
    """So that its output is unlike its input, and a tap on the wrong one shows."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (name,) = (name for name in tensors if name.endswith(f"layers.{support.LAYERS - 1}.mlp.down_proj.weight"))
    tensors[name] *= 10
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_fitted_mtp(folder, model, texts):
    torch.manual_seed(0)
    head = Mtp(model.config.text_config)
    tokens, states = torch.tensor(texts), final_states(model, texts)

    def loss():
        # With random tokens and a random start, so that it has to learn from each row's features.
        start = torch.randint(2 * PROMPT_LENGTH, ()).item()
        features, wanted = states[:, start:-2], tokens[:, start + 2 :]
        embeds = model.get_input_embeddings()(torch.randint_like(wanted, VOCAB))
        first = head(embeds, features)
        second = head(embeds, torch.cat([features[:, :1], first[:, :-1]], 1))  # from its own states
        logits = model.lm_head(torch.cat([first, second]))
        return functional.cross_entropy(logits.flatten(0, 1), wanted.repeat(2, 1).flatten())

    _fit(head.parameters(), loss, 200)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    list_mtp_head(folder)


def list_mtp_head(folder):
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def tokens_per_pass(engine, texts):
    """All at once, where the engine batches."""
    requests = [engine.add_request(text[:PROMPT_LENGTH], max_new_tokens=ANSWER_LENGTH) for text in texts]
    passes = sum(request.result().stats.target_passes for request in requests)
    return len(texts) * (ANSWER_LENGTH - 1) / passes

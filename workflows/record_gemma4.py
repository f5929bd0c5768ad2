"""Record transformers' logits for the tests' tiny Gemma 4 checkpoints. The tests' own transformers is too old for them.

Run it in an environment of its own, with torch, safetensors and a transformers that has `gemma4_assistant`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
import recorded

_SHARED = {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "vocab_size": 400,
    "vocab_size_per_layer_input": 400,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 24,
    "max_position_embeddings": 384,
    "final_logit_softcapping": 3.0,
    "eos_token_id": 2,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_PAIR = ["sliding_attention", "full_attention"]
_CONFIGS: dict[str, dict[str, Any]] = {
    "gemma4": {
        "num_hidden_layers": 4,
        "layer_types": _PAIR * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4-experts": {
        "num_hidden_layers": 2,
        "layer_types": _PAIR,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
}


_ASSISTANT = {
    "model_type": "gemma4_assistant",
    "architectures": ["Gemma4AssistantForCausalLM"],
    "backbone_hidden_size": 64,
    "text_config": _SHARED
    | {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", *_PAIR],
        "num_kv_shared_layers": 3,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "final_logit_softcapping": None,
    },
}


def random_model(name: str, config: dict[str, Any]) -> Any:
    """Its config and shapes are recorded, so that the tests can write the same weights."""
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items() if key != "lm_head.weight"}
    recording = {"transformers": transformers.__version__, "config": config, "shapes": shapes}
    (recorded.FOLDER / f"{name}.json").write_text(json.dumps(recording) + "\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        folder = recorded.write_checkpoint(Path(scratch), name)
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


def assistant_logits(target: Any, assistant: Any) -> torch.Tensor:
    """After a prompt, and then after each of some drafts, as `generate` calls it."""
    length = recorded.ASSISTANT_PROMPT
    read = target(torch.tensor([recorded.TEXT[: length - 1]]), output_hidden_states=True, return_shared_kv_states=True)
    state = read.hidden_states[-1][:, -1:]
    rows = []
    for token in recorded.TEXT[length - 1 : length + 2]:
        embedded = target.get_input_embeddings()(torch.tensor([[token]]))
        output = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[length - 1]]),
            shared_kv_states=read.shared_kv_states,
        )
        state = output.last_hidden_state
        rows.append(output.logits[0, 0])
    return torch.stack(rows)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    models = {name: random_model(name, _SHARED | own) for name, own in _CONFIGS.items()}
    logits = {name: model(torch.tensor([recorded.TEXT])).logits[0, recorded.ROWS] for name, model in models.items()}
    logits["gemma4-assistant"] = assistant_logits(models["gemma4"], random_model("gemma4-assistant", _ASSISTANT))
    for name, rows in logits.items():
        np.save(recorded.FOLDER / f"{name}.npy", rows.numpy())

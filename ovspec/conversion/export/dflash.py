"""DFlash in PyTorch, as export traces it. Parameter names are those of its checkpoints."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovspec.architectures.dflash import BlockAttention, DFlashConfig
from ovspec.architectures.eagle3 import HeadConfig
from ovspec.conversion.export.head import MLP, Angles, Attention, KeysValues, RMSNorm
from ovspec.transforms.fp16_scaling import FP16_MAX


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class _Layer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(
        self, stream: Tensor, context: Tensor, angles: Angles, mask: Tensor, past: KeysValues | None, scale: float
    ) -> tuple[Tensor, KeysValues]:
        # The context gets queries too, since OpenVINO's fused attention wants one for each new key.
        mixed, cache = self.self_attn.mix(torch.cat([context, self.input_layernorm(stream)], 1), angles, mask, past)
        stream = stream + self.self_attn.o_proj(_scaled(mixed[:, context.shape[1] :], scale))
        normed = self.post_attention_layernorm(stream)
        gate = _scaled(functional.silu(self.mlp.gate_proj(normed)), scale)
        return stream + self.mlp.down_proj(gate * self.mlp.up_proj(normed)), cache


class DFlash(nn.Module):
    """The context is the target's features, a row for each new token. The block follows it."""

    def __init__(self, config: DFlashConfig, tap_count: int) -> None:
        super().__init__()
        self.config = config
        width, eps = config.layer.hidden_size, config.layer.rms_norm_eps
        self.fc = nn.Linear(tap_count * width, width, bias=False)
        self.hidden_norm = RMSNorm(width, eps)
        self.layers = nn.ModuleList(_Layer(config.layer) for _ in config.attention)
        self.norm = RMSNorm(width, eps)
        self.feature_scale = 1.0
        self.stream_scale = 1.0

    def forward(
        self, embeds: Tensor, attention_mask: Tensor, positions: Tensor, features: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        """The block's states after the last norm, and then each layer's keys and values."""
        context = self.hidden_norm(self.fc(_scaled(features, self.feature_scale)))
        stream = _scaled(embeds, self.stream_scale)
        layers: list[_Layer] = list(self.layers)  # type: ignore[arg-type]
        angles = layers[0].self_attn.angles(positions)
        anchor = positions[:, features.shape[1] :][:, :1]
        caches: list[Tensor] = []
        for index, (layer, seen) in enumerate(zip(layers, self.config.attention, strict=True)):
            mask = _mask(seen, attention_mask, positions, anchor)
            own_past = (past[2 * index], past[2 * index + 1]) if past else None
            stream, cache = layer(stream, context, angles, mask, own_past, self.stream_scale)
            caches += cache
        return self.norm(stream), *caches

    @torch.no_grad()
    def scale_down(self, features: float, stream: float) -> None:
        """By powers of two, to stay inside FP16. A norm does not see a scale, once its epsilon is scaled too."""
        self.feature_scale = features
        self.stream_scale = stream
        self.hidden_norm.eps *= features**2
        self.norm.eps *= stream**2
        for name, module in self.layers.named_modules():
            if isinstance(module, RMSNorm) and name.endswith("layernorm"):
                module.eps *= stream**2
            if isinstance(module, nn.Linear) and name.endswith(("o_proj", "down_proj")) and module.bias is not None:
                module.bias.mul_(stream)


def _mask(seen: BlockAttention, attention_mask: Tensor, positions: Tensor, anchor: Tensor) -> Tensor:
    """By position, since earlier blocks stay in the cache as masked rows."""
    keys = attention_mask.cumsum(-1)[:, None, None, :] - 1
    queries = positions[:, None, :, None]
    last = queries if seen.is_causal else queries + attention_mask.shape[1]
    visible = (attention_mask[:, None, None, :] > 0) & (keys <= last)
    if seen.window:
        end = anchor[:, None, :, None] if seen.window_ends_at_anchor else queries + 1
        visible = visible & (keys >= end - seen.window)
    return torch.where(visible, 0.0, -FP16_MAX)


@dataclass
class DFlashCheckpoint:
    model: DFlash
    taps: tuple[int, ...]
    # Only speculators' layout may store these.
    embedding: Tensor | None
    lm_head: Tensor | None
    target_ids: Tensor

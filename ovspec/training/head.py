"""The Eagle3 head in PyTorch, which training needs for its gradients. `architectures/eagle3.py` is what runs."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ovspec.architectures.eagle3 import HeadConfig

KeysValues = tuple[Tensor, Tensor]
Angles = tuple[Tensor, Tensor]  # cosines and sines


class HeadOutput(NamedTuple):
    normed: Tensor  # what lm_head reads
    state: Tensor  # what the next draft step reads
    cache: KeysValues


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


class Attention(nn.Module):
    inv_freq: Tensor

    def __init__(self, config: HeadConfig, inputs: int) -> None:
        super().__init__()
        self.config = config
        width, size, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.q_proj = nn.Linear(inputs, config.heads * size, bias=bias)
        self.k_proj = nn.Linear(inputs, config.kv_heads * size, bias=bias)
        self.v_proj = nn.Linear(inputs, config.kv_heads * size, bias=bias)
        self.o_proj = nn.Linear(config.heads * size, width, bias=bias)
        self.q_norm = RMSNorm(size, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(size, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        rotation = config.layer.rope_parameters.rotation(size, config.max_positions)
        self.register_buffer("inv_freq", torch.tensor(rotation.frequencies)[None, :, None], persistent=False)
        self.rope_gain = rotation.gain

    def forward(self, x: Tensor, positions: Tensor, mask: Tensor, past: KeysValues | None) -> tuple[Tensor, KeysValues]:
        config = self.config
        batch, rows = x.shape[:2]
        query = self.q_norm(self.q_proj(x).view(batch, rows, config.heads, config.head_dim)).transpose(1, 2)
        key = self.k_norm(self.k_proj(x).view(batch, rows, config.kv_heads, config.head_dim)).transpose(1, 2)
        value = self.v_proj(x).view(batch, rows, config.kv_heads, config.head_dim).transpose(1, 2)
        cos, sin = self._angles(positions)
        query, key = (part * cos + self._rotate_half(part) * sin for part in (query, key))
        if past is not None:
            key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
        mixed = functional.scaled_dot_product_attention(query, self._per_head(key), self._per_head(value), mask)
        joined = mixed.transpose(1, 2).reshape(batch, rows, config.heads * config.head_dim)
        return self.o_proj(joined), (key, value)

    def _angles(self, positions: Tensor) -> Angles:
        with torch.autocast(positions.device.type, enabled=False):
            angles = (self.inv_freq @ positions[:, None, :].float()).transpose(1, 2)
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos(), angles.sin()
        if self.rope_gain != 1.0:
            cos, sin = cos * self.rope_gain, sin * self.rope_gain
        return cos.unsqueeze(1), sin.unsqueeze(1)

    def _rotate_half(self, x: Tensor) -> Tensor:
        half = self.config.head_dim // 2
        return torch.cat([-x[..., half:], x[..., :half]], -1)

    def _per_head(self, x: Tensor) -> Tensor:
        config = self.config
        if config.heads == config.kv_heads:
            return x
        batch, _, rows, _ = x.shape
        repeated = x[:, :, None].expand(batch, config.kv_heads, config.heads // config.kv_heads, rows, config.head_dim)
        return repeated.reshape(batch, config.heads, rows, config.head_dim)


class MLP(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, 2 * config.hidden_size)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(
        self, embeds: Tensor, hidden: Tensor, positions: Tensor, mask: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        normed = self.hidden_norm(hidden)
        attended, cache = self.self_attn(torch.cat([self.input_layernorm(embeds), normed], -1), positions, mask, past)
        stream = (normed if self.norm_before_residual else hidden.float()) + attended
        return stream + self.mlp(self.post_attention_layernorm(stream)), cache


class Eagle3Head(nn.Module):
    """Row j pairs token j+1 with the target's features at j, and predicts token j+2.

    Parameter names are those of the standard checkpoint layout. The embedding is the caller's.
    """

    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        tap_width, eps = config.target_hidden_size, config.rms_norm_eps
        self.input_norm = RMSNorm(config.tap_count * tap_width, eps) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(RMSNorm(tap_width, eps) for _ in range(config.tap_count) if config.fc_norm)
        self.fc = nn.Linear(config.tap_count * tap_width, config.hidden_size, bias=False)
        self.midlayer = Layer(config)
        self.norm = RMSNorm(config.hidden_size, eps) if config.final_norm else nn.Identity()
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False)

    def project(self, features: Tensor) -> Tensor:
        """The target's concatenated taps, brought to the head's width."""
        features = self.input_norm(features)
        if self.config.fc_norm:
            taps = features.split([self.config.target_hidden_size] * self.config.tap_count, -1)
            features = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], -1)
        return self.fc(features)

    def forward(
        self, embeds: Tensor, hidden: Tensor, positions: Tensor, mask: Tensor, past: KeysValues | None = None
    ) -> HeadOutput:
        stream, cache = self.midlayer(embeds, hidden, positions, mask, past)
        normed = self.norm(stream)
        return HeadOutput(normed, normed if self.config.feed_normed_state else stream, cache)

    def unroll(self, embeds: Tensor, features: Tensor, steps: int) -> Iterator[HeadOutput]:
        """Draft `steps` deep from every position at once, on the true tokens and the head's own states.

        `embeds` and `features` cover the same tokens. At step s, row j predicts token j+2+s; it sees
        the first step's rows up to j and its own chain, just as it does when drafting.
        """
        rows = features.shape[1]
        embeds = functional.pad(embeds, (0, 0, 0, steps))
        positions = torch.arange(rows, device=features.device)[None]
        mask = positions <= positions.T
        key_positions = positions
        hidden, cache = self.project(features), None
        for step in range(steps):
            if self.config.window:
                mask = mask & (positions.T + step - key_positions < self.config.window)
            output = self(embeds[:, step + 1 : step + 1 + rows], hidden, positions + step, mask, cache)
            yield output
            hidden, cache = output.state, output.cache
            mask = torch.cat([mask, positions == positions.T], 1)
            key_positions = torch.cat([key_positions, positions + step + 1], 1)

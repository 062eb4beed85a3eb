"""Language models that take their memory of earlier blocks, and return the new one."""

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

BYTES = 256
HEAD_WIDTH = 32


def _rotate(x: torch.Tensor, first: int) -> torch.Tensor:
    """Rotary positions, from `first`. Only distances matter, so memory needs no absolute ones."""
    half = HEAD_WIDTH // 2
    positions = torch.arange(first, first + x.shape[-2], device=x.device)
    angles = positions[:, None] * 1000.0 ** (-torch.arange(half, device=x.device) / half)
    cos, sin, left, right = angles.cos(), angles.sin(), x[..., :half], x[..., half:]
    return torch.cat([left * cos - right * sin, left * sin + right * cos], -1)


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, context: torch.Tensor, length: int) -> torch.Tensor:
        """`context` is the memory followed by the block's `length` positions."""

        def heads(x: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(x, -1, (-1, HEAD_WIDTH)).transpose(1, 2)

        past = context.shape[1] - length
        normed = self.norm(context)
        query = _rotate(heads(self.query(normed[:, past:])), past)
        key, value = map(heads, self.key_value(normed).chunk(2, -1))
        visible = torch.ones(length, past + length, dtype=torch.bool, device=key.device).tril(past)
        attended = F.scaled_dot_product_attention(query, _rotate(key, 0), value, visible)
        x = context[:, past:] + self.mix(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.feed(x)
        return result


class Transformer(nn.Module):
    """Each layer also attends to its own last `memory` inputs, as in Transformer-XL."""

    def __init__(self, width: int, layers: int, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self.embed = nn.Embedding(BYTES, width)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(
        self, tokens: torch.Tensor, past: Any, dropped: Collection[int] = ()
    ) -> tuple[torch.Tensor, Any]:
        x, kept = self.embed(tokens), []
        for index, layer in enumerate(self.layers):
            context = torch.cat([past[index], x], 1) if past else x
            kept.append(context[:, -self.memory :])
            if index not in dropped:
                x = layer(context, tokens.shape[1])
        return self.head(x), kept if self.memory else None


class LSTM(nn.Module):
    def __init__(self, width: int, layers: int, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self.embed = nn.Embedding(BYTES, width)
        self.layers = nn.ModuleList(nn.LSTM(width, width, batch_first=True) for _ in range(layers))
        self.head = nn.Linear(width, BYTES)

    def forward(
        self, tokens: torch.Tensor, past: Any, dropped: Collection[int] = ()
    ) -> tuple[torch.Tensor, Any]:
        x, states = self.embed(tokens), list(past or [None] * len(self.layers))
        for index, layer in enumerate(self.layers):
            if index not in dropped:
                # Under autocast, torch's LSTM raises on a CPU that has no kernel for the type.
                with torch.autocast("cpu", enabled=False):
                    output, states[index] = layer(x, states[index])
                x = x + output
        return self.head(x), states if self.memory else None

"""The demo's transformer, and the task that it learns: to go on counting."""

import torch
from torch import nn

_VOCABULARY = 64
_WIDTH = 256
_LAYERS = 4
_CONTEXT = 8
_BATCH = 8

Batch = tuple[torch.Tensor, torch.Tensor]


class _Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, _WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(_CONTEXT, _WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.add(self.tokens(tokens), self.positions)


class _CausalLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            _WIDTH, 4, 4 * _WIDTH, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        output: torch.Tensor = self.layer(hidden, mask, is_causal=True)
        return output


def make_model() -> nn.Sequential:
    """The same weights at each call, as two halves that can be pipeline stages."""
    torch.manual_seed(0)
    layers = [_CausalLayer() for _ in range(_LAYERS)]
    head = [nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)]
    return nn.Sequential(
        nn.Sequential(_Embedding(), *layers[: _LAYERS // 2]),
        nn.Sequential(*layers[_LAYERS // 2 :], *head),
    )


def make_batch(step: int) -> Batch:
    """Runs of consecutive tokens, and the token that follows each."""
    starts = torch.randint(_VOCABULARY, (_BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = starts + torch.arange(_CONTEXT)
    return tokens % _VOCABULARY, (tokens + 1) % _VOCABULARY


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

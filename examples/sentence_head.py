"""What a model of sentence-transformers does to its encoder's vectors: pools, projects, scales."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from examples.settings import (
    chosen,
    from_settings,
    read_json,
    read_optional_settings,
    read_settings,
)
from stagec import Tensor, load_weights, nn
from stagec import functional as F


def _weighted_mean(x: Tensor, shares: Tensor) -> Tensor:
    return F.sum(x * shares, axis=1) / F.sum(shares, axis=1)


def _ranks(mask: Tensor) -> Tensor:
    """1 for the first token, 2 for the second and so on, and 0 for padding."""
    return F.cumulative_sum(mask, axis=1) * mask


def _last(x: Tensor, mask: Tensor) -> Tensor:
    return F.sum(F.where(_ranks(mask) == F.sum(mask, axis=1, keepdims=True), x, 0), axis=1)


#: Each gives `[batch, width]` from `[batch, length, width]`, and a mask of `[batch, length, 1]`.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: x[:, 0],
    "max": lambda x, mask: F.max(F.where(mask != 0, x, -F.inf), axis=1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda x, mask: F.sum(x * mask, axis=1) / F.sqrt(F.sum(mask, axis=1)),
    "weightedmean": lambda x, mask: _weighted_mean(x, _ranks(mask)),
    "lasttoken": _last,
}
#: Before `pooling_mode`, a file had a flag for each pooling, named `pooling_mode_` and then this.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": F.positive,
    "Tanh": F.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": F.sigmoid,
}
_FIXED_STEP_SETTINGS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


@dataclass(frozen=True)
class Dense:
    """A projection, as its `config.json` describes it."""

    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "Tanh"

    def layer(self) -> nn.Module:
        name = self.activation_function.rpartition(".")[2]
        linear = nn.Linear(self.in_features, self.out_features, self.bias)
        return nn.Sequential(linear, chosen("activation_function", name, _ACTIVATIONS))


@dataclass(frozen=True)
class Normalize:
    """Scales each vector to a length of 1."""

    def layer(self) -> Callable[[Tensor], Tensor]:
        return _normalize


def _normalize(x: Tensor) -> Tensor:
    return F.divide(x, F.maximum(F.sqrt(F.sum(x * x, axis=-1, keepdims=True)), 1e-12))


@dataclass(frozen=True)
class HeadConfig:
    """The poolings, whose results are joined; the steps after that; and how many features stay."""

    poolings: Sequence[str] = ("mean",)
    steps: Sequence[Dense | Normalize] = (Normalize(),)
    truncate_dim: int | None = None

    @staticmethod
    def read(folder: Path) -> HeadConfig:
        overall = read_optional_settings(folder / "config_sentence_transformers.json")
        fixed = {"include_prompt": True} if overall.get("default_prompt_name") else {}
        pooling, steps = _modules(folder)
        return HeadConfig(
            _pooling_names(read_settings(pooling, fixed)) if pooling else HeadConfig.poolings,
            tuple(_read_step(kind, path) for kind, path in steps),
            overall.get("truncate_dim"),
        )


def _modules(folder: Path) -> tuple[Path | None, list[tuple[str, Path]]]:
    """The pooling's file, and each later module's kind and folder. A bare encoder lists none."""
    if not (listing := folder / "modules.json").exists():
        pooling = folder / "1_Pooling" / "config.json"
        return pooling if pooling.exists() else None, [("Normalize", folder / "2_Normalize")]
    modules = [(m["type"].rpartition(".")[2], folder / m["path"]) for m in read_json(listing)]
    if modules[:1] != [("Transformer", folder)] or [kind for kind, _ in modules[1:2]] != [
        "Pooling"
    ]:
        raise ValueError(f"{listing} must begin with a Transformer in its folder, and a Pooling")
    return modules[1][1] / "config.json", modules[2:]


def _pooling_names(settings: Mapping[str, Any]) -> Sequence[str]:
    flagged = [name for flag, name in _FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    names = settings.get("pooling_mode") or flagged or "mean"
    return (names,) if isinstance(names, str) else tuple(names)


def _read_step(kind: str, folder: Path) -> Dense | Normalize:
    kinds: dict[str, Callable[..., Dense | Normalize]] = {"Dense": Dense, "Normalize": Normalize}
    make = chosen("a module after the pooling", kind, kinds)
    read = read_settings if make is Dense else read_optional_settings
    return from_settings(make, read(folder / "config.json", _FIXED_STEP_SETTINGS))


def read_head_weights(folder: Path, prefix: str) -> dict[str, object]:
    """The weights of the projections, for a `Head` whose names begin with `prefix`."""
    return {
        f"{prefix}steps.{number}.{name.replace('linear', '0')}": array
        for number, (kind, path) in enumerate(_modules(folder)[1])
        if kind == "Dense"
        for name, array in load_weights(path).items()
    }


class Head(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        self.poolings = [chosen("pooling_mode", name, _POOLINGS) for name in config.poolings]
        self.steps = [step.layer() for step in config.steps]
        self.width = config.truncate_dim

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """A vector for each sentence, from one for each token. Padding follows the tokens."""
        shares = F.astype(mask, F.float32)[:, :, None]
        x = F.concat([pool(x, shares) for pool in self.poolings], axis=-1)
        for step in self.steps:
            x = step(x)
        return x[:, : self.width]

"""One file of `torch.save`, which PyTorch reads without running any code of its pickle."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stagec.errors import MissingPackageError, WeightError
from stagec.ir.dtypes import Array, DType
from stagec.runtime.weights.mapped_file import MappedFile
from stagec.runtime.weights.stored import StoredArray, dtype_named
from stagec.support.forks import importing

#: Before this version, a pickle could run code in spite of `weights_only`.
_OLDEST_TORCH = "2.6"
#: Where a checkpoint of training keeps the model's weights, beside the optimizer's state.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model")


class TorchFile(MappedFile):
    """An open file with its tensors, which are mapped unless it has the format before 1.6."""

    def __init__(self, path: Path) -> None:
        self._torch = _import_torch(path)
        try:
            super().__init__(path)
            can_map = zipfile.is_zipfile(path)
            self._saved = self._torch.load(path, "cpu", weights_only=True, mmap=can_map)
        except pickle.UnpicklingError as error:
            raise WeightError(
                f"{path} is damaged, or its pickle holds objects that could run code when loaded; "
                "save only the tensors, as torch.save(model.state_dict(), path) does"
            ) from error
        except Exception as error:  # Damage shows in the archive, the pickle, or a storage.
            raise WeightError(f"{path} is not a readable PyTorch checkpoint: {error}") from error

    def tensors(self) -> dict[str, StoredArray]:
        """Every tensor of the model, by name. The keys of nested dicts are joined by dots."""
        if not isinstance(self._saved, Mapping):
            raise WeightError(
                f"{self.path} holds a {type(self._saved).__name__}, not tensors by name; "
                "save a dict of them, such as model.state_dict()"
            )
        models = (dict(self._within(self._saved.get(key))) for key in _MODEL_KEYS)
        found = next(filter(None, models), None) or dict(self._within(self._saved))
        return {name: self._stored(name, tensor) for name, tensor in found.items()}

    def _within(self, saved: object, *outer: object) -> Iterator[tuple[str, Any]]:
        if isinstance(saved, Mapping) and not any(saved is holder for holder in outer):
            for key, value in saved.items():
                if isinstance(value, self._torch.Tensor):
                    yield str(key), value
                for name, tensor in self._within(value, saved, *outer):
                    yield f"{key}.{name}", tensor

    def _stored(self, name: str, tensor: Any) -> StoredArray:
        dtype = str(tensor.dtype).removeprefix("torch.")
        if tensor.is_meta or tensor.layout != self._torch.strided:
            dtype = f"{'meta' if tensor.is_meta else 'sparse'} {dtype}"
        load = partial(self._load, tensor)
        return StoredArray(self, name, dtype_named(dtype), tuple(tensor.shape), load)

    def _load(self, tensor: Any) -> Array:
        if tensor.dtype != self._torch.bfloat16:
            array: Array = tensor.numpy(force=True)
            return array
        bits = tensor.detach().resolve_neg().view(self._torch.int16)  # NumPy has no bfloat16.
        return self._load(bits).view(DType.bfloat16.dtype)


def _import_torch(path: Path) -> Any:
    message = (
        f"{path} is a PyTorch checkpoint, and reading one safely needs torch {_OLDEST_TORCH} or "
        "later; install that, or get the weights as a safetensors file"
    )
    try:
        with importing:
            import torch
    except ImportError as error:
        raise MissingPackageError(message) from error
    if torch.__version__ < _OLDEST_TORCH:  # It compares as a version, not as a text.
        raise MissingPackageError(message)
    return torch

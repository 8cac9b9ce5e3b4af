"""Turns an image file into the pixels that a classifier expects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps

from examples.settings import from_settings, read_settings

_FIXED_SETTINGS = {"do_resize": True, "do_rescale": True, "do_normalize": True}

#: Models with an input of this size or more see the whole image, squeezed into a square.
_UNCROPPED_SIZE = 384


@dataclass(frozen=True)
class Preprocessor:
    """The settings of `preprocessor_config.json`, under their names there."""

    size: int = 384
    crop_pct: float = 0.875
    resample: int = Image.Resampling.BICUBIC
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)

    @staticmethod
    def read(folder: Path) -> Preprocessor:
        settings = read_settings(folder / "preprocessor_config.json", _FIXED_SETTINGS)
        if isinstance(size := settings.get("size"), dict):
            settings["size"] = size["shortest_edge"]
        return from_settings(Preprocessor, settings)

    def pixels(self, file: Path) -> npt.NDArray[np.float32]:
        """The image, upright and normalized, as `[3, size, size]`."""
        with Image.open(file) as image:
            square = self._square(ImageOps.exif_transpose(image).convert("RGB"))
        normalized = (np.asarray(square) / 255 - self.image_mean) / self.image_std
        return np.asarray(normalized.transpose(2, 0, 1), np.float32)

    def _square(self, image: Image.Image) -> Image.Image:
        if self.size >= _UNCROPPED_SIZE:
            return image.resize((self.size, self.size), self.resample)
        shortest = int(self.size / self.crop_pct)
        width, height = (side * shortest // min(image.size) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        resized = image.resize((width, height), self.resample)
        return resized.crop((left, top, left + self.size, top + self.size))

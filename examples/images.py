"""Turns an image file into the pixels that a classifier expects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import numpy.typing as npt
from PIL import Image, ImageOps

from examples.settings import from_settings, read_settings

_FIXED_SETTINGS = {"do_resize": True, "do_center_crop": False, "do_pad": False}

#: Models with an input of this size or more see the whole image, squeezed into a square.
_UNCROPPED_SIZE = 384


@dataclass(frozen=True)
class Preprocessor:
    """The settings of `preprocessor_config.json`, under their names there."""

    size: int = 384
    crop_pct: float = 0.875
    resample: int = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)

    @staticmethod
    def read(folder: Path) -> Preprocessor:
        settings = read_settings(folder / "preprocessor_config.json", _FIXED_SETTINGS)
        kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        if kind is not None and not kind.startswith("ConvNext"):
            raise ValueError(f"the image processor must be that of ConvNext, but is {kind!r}")
        if isinstance(size := settings.get("size"), dict):
            if not size.get("shortest_edge"):
                raise ValueError(f"size must give a shortest_edge, but is {size}")
            settings["size"] = size["shortest_edge"]
        return from_settings(Preprocessor, {k: v for k, v in settings.items() if v is not None})

    def pixels(self, file: Path) -> npt.NDArray[np.float32]:
        """The image, upright and normalized, as `[3, size, size]`."""
        with Image.open(file) as image:
            square = self._square(ImageOps.exif_transpose(image).convert("RGB"))
        values = np.asarray(square) * (self.rescale_factor if self.do_rescale else 1.0)
        if self.do_normalize:
            values = (values - self.image_mean) / self.image_std
        return np.asarray(values.transpose(2, 0, 1), np.float32)

    def _square(self, image: Image.Image) -> Image.Image:
        if self.size >= _UNCROPPED_SIZE:
            return image.resize((self.size, self.size), self.resample)
        shortest = int(self.size / self.crop_pct)
        width, height = (side * shortest // min(image.size) for side in image.size)
        left, top = (width - self.size) // 2, (height - self.size) // 2
        resized = image.resize((width, height), self.resample)
        return resized.crop((left, top, left + self.size, top + self.size))

"""Three extension ops for stagec, each of which runs in another way."""

from stagec_signal.filters import Fir, fir
from stagec_signal.fourier import Fft, fft
from stagec_signal.periodic import Snake, snake

__all__ = ["Fft", "Fir", "Snake", "fft", "fir", "snake"]

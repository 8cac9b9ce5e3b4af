"""Turns text into the inputs of a voice of Piper, as the JSON file beside its model says."""

import json
import re
import shutil
import subprocess
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

LJSPEECH = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_START, _GAP, _END = "^", "_", "$"
_CLOSING = r"""["'\u2019\u201d)]*"""
_SENTENCE_END = re.compile(rf"(?<=[.?!]){_CLOSING}\s+|\n\s*\n")
#: A mark that ends a clause, unlike the one in "3.5" or "12:30".
_CLAUSE_END = re.compile(rf"([,:;.?!]){_CLOSING}(?:\s+|$)")
#: How espeak-ng notes a change of language, such as "(fr)".
_LANGUAGE = re.compile(r"\([^)]*\)")


@dataclass(frozen=True)
class Voice:
    """What a model was trained with."""

    sample_rate: int
    language: str
    speakers: int
    ids: Mapping[str, Sequence[int]]
    #: The usual noise of the sound, length of a phoneme, and noise of that length.
    scales: tuple[float, float, float]

    @classmethod
    def read(cls, path: Path) -> Self:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
        try:
            if config.get("phoneme_type", "espeak") != "espeak":
                raise ValueError(f"the voice {str(path)!r} does not take the phonemes of espeak-ng")
            usual = config["inference"]
            return cls(
                config["audio"]["sample_rate"],
                config["espeak"]["voice"],
                config["num_speakers"],
                config["phoneme_id_map"],
                (usual["noise_scale"], usual["length_scale"], usual["noise_w"]),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{str(path)!r} describes no voice of Piper: {error!r}") from None

    def phonemes(self, text: str) -> list[str]:
        """Each sentence in the phonetic alphabet, with the marks that espeak-ng would drop."""
        sentences = []
        for sentence in _SENTENCE_END.split(text):
            parts = [*_CLAUSE_END.split(sentence), ""]
            clauses = zip(map(self._pronounced, parts[::2]), parts[1::2], strict=True)
            sentences.append(" ".join(sounds + mark for sounds, mark in clauses if sounds))
        return list(filter(None, sentences))

    def _pronounced(self, clause: str) -> str:
        if not clause.strip():
            return ""
        if (program := shutil.which("espeak-ng")) is None:
            raise FileNotFoundError("phonemes need espeak-ng; install it with your system's tools")
        command = [program, "-q", "--ipa", "-b", "1", "-v", self.language, "--stdin"]
        words = " ".join(clause.replace("\0", " ").split())
        done = subprocess.run(command, input=f"{words}\n", capture_output=True, encoding="utf-8")
        if done.returncode:
            raise OSError(f"espeak-ng has failed: {done.stderr.strip()}")
        return " ".join(_LANGUAGE.sub("", done.stdout).split())

    def inputs(
        self, phonemes: str, speaker: int = 0, speed: float = 1, noise: float = 1
    ) -> dict[str, np.ndarray]:
        """The model's inputs for one sentence. Phonemes that the voice lacks are left out."""
        if not 0 <= speaker < self.speakers:
            raise ValueError(f"the speaker must be from 0 to {self.speakers - 1}, not {speaker}")
        known = [x for x in unicodedata.normalize("NFD", phonemes) if x in self.ids]
        ids = [number for x in _GAP.join([_START, *known, _END]) for number in self.ids[x]]
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.multiply(self.scales, [noise, 1 / speed, noise], dtype=np.float32),
        }
        return inputs | ({"sid": np.array([speaker], np.int64)} if self.speakers > 1 else {})

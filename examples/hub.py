"""Finds a model's files, in a local folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

_FILES = [
    "config.json",
    "*_config.json",
    "chat_template.jinja",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
]


def model_folder(name_or_folder: str) -> Path:
    """The folder with a model's configuration, tokenizer and weights, downloaded on first use."""
    local = Path(name_or_folder).expanduser()
    if local.is_dir():
        return local
    try:
        return Path(snapshot_download(name_or_folder, allow_patterns=_FILES))
    except Exception as error:  # The hub's errors share no base with those of its HTTP client.
        raise FileNotFoundError(
            f"{name_or_folder!r} is not a folder, and the hub did not give such a model: {error}"
        ) from error

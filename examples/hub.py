"""Finds a model's files, in a local folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download

_FILES = [
    "config.json",
    "*_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "tokenizer.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    # Those of sentence-transformers, whose modules have folders such as `1_Pooling`.
    "config_sentence_transformers.json",
    "modules.json",
    "[0-9]_*/*",
]
#: For a model that has no safetensors files. Reading these needs PyTorch.
_PYTORCH_FILES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]


def model_folder(name_or_folder: str) -> Path:
    """The folder with a model's configuration, tokenizer and weights, downloaded on first use."""
    local = Path(name_or_folder).expanduser()
    if local.is_dir():
        return local
    try:
        folder = Path(snapshot_download(name_or_folder, allow_patterns=_FILES))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(name_or_folder, allow_patterns=_PYTORCH_FILES)
    except Exception as error:  # The hub's errors share no base with those of its HTTP client.
        raise FileNotFoundError(
            f"{name_or_folder!r} is not a folder, and the hub did not give such a model: {error}"
        ) from error
    return folder


def model_file(name_or_path: str) -> Path:
    """A local file, or one that is named as `owner/model/file` and downloaded on first use."""
    local, parts = Path(name_or_path).expanduser(), name_or_path.split("/", 2)
    if local.parent.is_dir() or len(parts) < 3 or not parts[0]:
        return local
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:
        raise FileNotFoundError(
            f"{name_or_path!r} is not a file, and the hub did not give such a one: {error}"
        ) from error

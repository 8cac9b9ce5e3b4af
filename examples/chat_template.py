"""Writes a conversation in the form that a chat model was trained on."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeAlias

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from examples.settings import read_settings

#: A `role`, which is "system", "user" or "assistant", and its `content`.
Message: TypeAlias = Mapping[str, str]


class ChatTemplate:
    """The Jinja template of a checkpoint. It is code from elsewhere, so it runs in a sandbox."""

    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if not isinstance(source, str):
            raise ValueError(f"{folder} has no chat template; choose a model tuned for chat")
        self._source = source
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and token is not None
        }

    def render(self, messages: Sequence[Message]) -> str:
        """The text of `messages`, up to where the assistant's next reply begins."""
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        try:
            return environment.from_string(self._source).render(
                messages=messages,
                add_generation_prompt=True,
                raise_exception=_refuse,
                **self._special_tokens,
            )
        except TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)

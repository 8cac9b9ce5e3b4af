"""Writes a conversation in the form that a chat model was trained on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from examples.settings import read_optional_settings, read_settings

#: A `role`, which is "system", "user" or "assistant", and its `content`.
Message: TypeAlias = Mapping[str, str]


class Template:
    """A model's Jinja template. It is code from elsewhere, so it runs in a sandbox."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source, self._special_tokens = source, special_tokens

    def render(self, messages: Sequence[Message]) -> str:
        """The text of `messages`, up to where the assistant's next reply begins."""
        variables = {"tools": None, "documents": None, **self._special_tokens}
        try:
            template = _environment().from_string(self._source)
            return template.render(variables, messages=messages, add_generation_prompt=True)
        except Exception as error:  # A template's expressions may raise anything.
            raise ValueError(f"the chat template failed: {error}") from error


class ChatTemplate(Template):
    """The template in the folder of a checkpoint."""

    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder / "tokenizer_config.json")
        file = folder / "chat_template.jinja"
        source = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        if isinstance(source, dict):
            source = source.get("default")
        if not isinstance(source, str):
            raise ValueError(f"{folder} has no chat template; choose a model tuned for chat")
        super().__init__(source, _special_tokens(folder, settings))


def _special_tokens(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    if "added_tokens_decoder" not in settings:  # Older checkpoints have a file for these.
        settings = settings | read_optional_settings(folder / "special_tokens_map.json")
    tokens = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        tokens |= extra
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in tokens.items()
        if isinstance(token, dict | str)
    }


def _environment() -> ImmutableSandboxedEnvironment:
    """Jinja with the tags, filters and functions that transformers gives to a template."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and prints what it holds."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts the keys, and escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)

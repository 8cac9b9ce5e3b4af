"""Chats with a Llama-style model, choosing the likeliest token at each step."""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import llama_model, script
from examples.chat_template import ChatTemplate, Message
from examples.decoding import Session
from examples.hub import model_folder
from examples.streaming import stream_text


@dataclasses.dataclass
class Chat:
    """A conversation. The model reads only what each turn adds, as the rest is in its cache."""

    session: Session
    tokenizer: Tokenizer
    template: ChatTemplate
    #: The system's message, if there is one.
    instructions: list[Message] = dataclasses.field(default_factory=list)
    #: The user's and the assistant's messages, in turns.
    history: list[Message] = dataclasses.field(default_factory=list)

    def reply(self, message: str, most_tokens: int) -> Iterator[str]:
        """The pieces of the answer. The oldest turns are forgotten if the context needs room."""
        turns = [*self.history, {"role": "user", "content": message}]
        room = self.session.config.context_length - most_tokens
        while len(prompt := self._encode(turns)) > room and len(turns) > 1:
            turns = turns[2:]
        tokens = itertools.islice(self.session.resume(prompt), most_tokens)
        answer = ""
        for text in stream_text(tokens, self.tokenizer.decode):
            answer += text
            yield text
        self.history = [*turns, {"role": "assistant", "content": answer}]

    def _encode(self, turns: list[Message]) -> list[int]:
        text = script.valid_text(self.template.render(self.instructions + turns))
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)


def parse_options() -> argparse.Namespace:
    parser = script.option_parser(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("messages", nargs="*", help="your turns; without any, you are asked")
    parser.add_argument("--system", help="instructions to the model, in place of its usual ones")
    parser.add_argument(
        "--tokens", type=script.positive_int, default=256, help="the most tokens in a reply"
    )
    parser.add_argument(
        "--context", type=script.positive_int, default=2048, help="the most tokens to remember"
    )
    parser.add_argument(
        "--composed", action="store_true", help="compose attention, SiLU and the norms by hand"
    )
    script.add_quantize_option(parser)
    return parser.parse_args()


def start_chat(options: argparse.Namespace) -> Chat:
    folder = model_folder(options.model)
    config = llama_model.Config.read(folder)
    if options.context < config.context_length:
        config = dataclasses.replace(config, max_position_embeddings=options.context)
    tokenizer, template = script.read_tokenizer(folder), ChatTemplate(folder)
    run = script.compile_and_report(
        lambda: llama_model.stage(config, composed=options.composed).to(options.device),
        llama_model.read_weights(folder),
        config.layer_count,
        options.quantize,
    )
    chat = Chat(Session(config, run), tokenizer, template)
    if options.system is not None:
        chat.instructions.append({"role": "system", "content": options.system})
    return chat


def typed_messages() -> Iterator[str]:
    """The lines of standard input that are not blank, until it ends."""
    while True:
        try:
            line = input("You: " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def main() -> None:
    options = parse_options()
    chat = start_chat(options)
    for message in options.messages or typed_messages():
        if options.messages or not sys.stdin.isatty():
            print(f"You: {script.valid_text(message)}")
        print("Model: ", end="", flush=True)
        for text in chat.reply(message, options.tokens):
            print(text, end="", flush=True)
        print("\n")


if __name__ == "__main__":
    script.run_script(main)

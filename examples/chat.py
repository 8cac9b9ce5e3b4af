"""Chats with a Llama-style model, in one conversation or in several at once.

The model may also be a GGUF file: its path, or `owner/model/file` on the hub.
"""

import argparse
import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1]))  # Finds `examples` from any folder.

from examples import llama_model, script
from examples.batching import Batch, Conversation, stage_batch
from examples.chat_template import ChatTemplate, Message, Template
from examples.decoding import Session
from examples.hub import model_file, model_folder
from examples.llama_gguf import LlamaFile
from examples.sampling import Sampling
from examples.slots import CACHE_DTYPES
from examples.streaming import stream_text
from stagec import Quantization


@dataclasses.dataclass
class Chat:
    """A conversation. The model reads only what each turn adds, as the rest is in its cache."""

    session: Session | Conversation
    tokenizer: Tokenizer
    template: Template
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
        answer = ""
        with contextlib.closing(self.session.resume(prompt)) as tokens:
            for text in stream_text(itertools.islice(tokens, most_tokens), self.tokenizer.decode):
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
    parser.add_argument(
        "--parallel", action="store_true", help="answer all messages at once, each by itself"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        help="0 takes the likeliest token; 1 if you give a --top option",
    )
    parser.add_argument("--top-k", type=int, default=0, help="draw among so many likely tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, help="draw among the likeliest with this probability"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="of the draws; each further conversation adds 1"
    )
    parser.add_argument(
        "--cache", choices=CACHE_DTYPES, default="float32", help="the dtype of keys and values"
    )
    script.add_quantize_option(parser)
    parser.add_argument(
        "--activations", action="store_true", help="round activations too, for prompts and batches"
    )
    options = parser.parse_args()
    if options.activations and options.quantize is None:
        if not options.model.lower().endswith(".gguf"):
            parser.error("--activations needs --quantize, or a GGUF file")
        options.quantize = "int8"  # The weights that are quantized already keep their formats.
    return options


def read_model(name: str) -> tuple[llama_model.Config, Mapping[str, object], Tokenizer, Template]:
    if name.lower().endswith(".gguf"):
        file = LlamaFile(model_file(name))
        config = file.config()
        return config, file.weights(config), file.tokenizer(), file.template()
    folder = model_folder(name)
    config, weights = llama_model.Config.read(folder), llama_model.read_weights(folder)
    return config, weights, script.read_tokenizer(folder), ChatTemplate(folder)


def start_chats(options: argparse.Namespace, count: int) -> list[Chat]:
    """Conversations that share one batch."""
    temperature = options.temperature
    if temperature is None:
        temperature = float(options.top_k != 0 or options.top_p != 1)
    seeds = range(options.seed, options.seed + count)
    samplings = [Sampling(temperature, options.top_k, options.top_p, seed) for seed in seeds]
    config, weights, tokenizer, template = read_model(options.model)
    if options.context < config.context_length:
        config = dataclasses.replace(config, max_position_embeddings=options.context)
    model = llama_model.Llama(config, options.composed)
    run = script.compile_and_report(
        lambda: stage_batch(model, config, options.cache).to(options.device),
        weights,
        config.layer_count,
        options.quantize and Quantization(options.quantize, activations=options.activations),
    )
    batch = Batch(config, run, count, options.cache)
    system: list[Message] = []
    if options.system is not None:
        system.append({"role": "system", "content": options.system})
    return [Chat(batch.join(sampling), tokenizer, template, system) for sampling in samplings]


def typed_messages() -> Iterator[str]:
    """The lines of standard input that are not blank, until it ends."""
    while True:
        try:
            line = input("You: " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line


def answer_together(chats: Sequence[Chat], messages: Sequence[str], most_tokens: int) -> list[str]:
    """Takes a piece of each reply in turn, so that each step of the batch serves them all."""
    replies = [chat.reply(text, most_tokens) for chat, text in zip(chats, messages, strict=True)]
    rounds = list(itertools.zip_longest(*replies, fillvalue=""))
    return ["".join(pieces[number] for pieces in rounds) for number in range(len(chats))]


def main() -> None:
    options = parse_options()
    if options.parallel:
        messages = options.messages or list(typed_messages())
        answers = answer_together(start_chats(options, len(messages)), messages, options.tokens)
        for message, answer in zip(messages, answers, strict=True):
            print(f"You: {script.valid_text(message)}\nModel: {answer}\n")
        return
    (chat,) = start_chats(options, 1)
    for message in options.messages or typed_messages():
        if options.messages or not sys.stdin.isatty():
            print(f"You: {script.valid_text(message)}")
        print("Model: ", end="", flush=True)
        for text in chat.reply(message, options.tokens):
            print(text, end="", flush=True)
        print("\n")


if __name__ == "__main__":
    script.run_script(main)

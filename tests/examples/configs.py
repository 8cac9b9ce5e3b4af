"""Small forms of the example models. `dataclasses.replace` gives a test the variant it needs."""

from examples import gpt2_model, llama_model, minilm_model, resnet_model

# For comparing values: the sizes are uneven, so that a mix-up of axes shows.
GPT2 = gpt2_model.Config(
    vocab_size=256, n_positions=40, n_embd=24, n_layer=3, n_head=2, eos_token_id=None
)
LLAMA = llama_model.Config(
    vocab_size=256,
    hidden_size=20,
    intermediate_size=36,
    num_hidden_layers=3,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=8,
    max_position_embeddings=48,
    rope_theta=100.0,
    eos_token_id=None,
    dtype="bfloat16",
)
MINILM = minilm_model.Config(
    vocab_size=256,
    hidden_size=24,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=3,
    max_position_embeddings=33,
)
RESNET = resnet_model.Config(
    embedding_size=6,
    hidden_sizes=(12, 20),
    depths=(3, 1),
    id2label={"0": "cat", "1": "dog", "2": "fish"},
)

# For looking at a graph's structure: as narrow as the models can be.
NARROW_GPT2 = gpt2_model.Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=3, n_head=2)
_NARROW = {
    "vocab_size": 11,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
NARROW_LLAMA = llama_model.Config(**_NARROW, num_key_value_heads=1, max_position_embeddings=8)
NARROW_MINILM = minilm_model.Config(**_NARROW)

# For a GPU, whose tiles are larger.
WIDE_GPT2 = gpt2_model.Config(
    vocab_size=301, n_positions=96, n_embd=128, n_layer=2, n_head=2, eos_token_id=None
)
WIDE_LLAMA = llama_model.Config(
    vocab_size=301,
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=96,
    eos_token_id=None,
    dtype="bfloat16",
)
WIDE_RESNET = resnet_model.Config(
    embedding_size=8, hidden_sizes=(16, 40), depths=(2, 1), id2label=dict.fromkeys("012", "")
)

"""A small language model with random weights, the same on every rank."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 256


def random_llama(width):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return LlamaForCausalLM(config)

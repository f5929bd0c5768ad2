"""GGUF files: their config, tokenizer and tensors, each in transformers' words."""

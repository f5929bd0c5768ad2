"""Checkpoints that are quantised already: AWQ, GPTQ, compressed-tensors, FP8 and MLX."""

"""Benchmarks in the manner of llm_bench, with every run paired against plain decoding."""

"""Graphs with static shapes and no state, for the models that the NPU plugin's own LLM pipeline cannot run."""

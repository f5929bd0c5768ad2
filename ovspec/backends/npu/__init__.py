"""The NPU plugin's LLM path: one sequence, in static shapes."""

"""GGUF files, read with the `gguf` library and unpacked into a Hugging Face folder for the exporter."""

"""OpenAI's routes: their bodies to prompts and options, and chunks to their answers."""

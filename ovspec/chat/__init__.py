"""Conversations as text: chat templates, thoughts and tools. `ovspec.text` turns them into tokens and back."""

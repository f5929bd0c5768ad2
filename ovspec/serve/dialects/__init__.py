"""A package for each protocol. It reads its requests into ours, and writes our answers as its own."""

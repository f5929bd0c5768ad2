"""Checkpoint readers, the head's one definition, IR export and weight compression."""

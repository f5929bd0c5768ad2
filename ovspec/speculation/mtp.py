"""Drafts with the multi-token prediction head that a Qwen3.5 checkpoint brings along."""

from ovspec.speculation.eagle3 import Eagle3Drafter


class MtpDrafter(Eagle3Drafter):
    """Its rows pair up as Eagle3's do. Only its graph differs: its one feature is what the target's LM head reads."""

    name = "mtp"

"""Decoding options and the one sampler, with its grammar and watermark. No OpenVINO here."""

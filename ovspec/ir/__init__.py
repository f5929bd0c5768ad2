"""Lowers a model to OpenVINO's IR: an ordinary stateful export, written one part of a weight at a time."""

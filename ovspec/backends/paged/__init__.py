"""OpenVINO's PagedAttention, on the CPU and GPU: many sequences in one pass."""

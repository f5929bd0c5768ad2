"""The likeliest few of a row of logits."""

import numpy as np


def top_k(logits: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Their indices, best first, and their probabilities. Those are NaN unless the top logit is finite."""
    count = min(count, len(logits))
    with np.errstate(invalid="ignore"):
        weights = np.exp(logits - logits.max(), dtype=np.float32)
    indices = np.argpartition(logits, -count)[-count:]
    indices = indices[np.argsort(-logits[indices])]
    return indices, weights[indices] / weights.sum()

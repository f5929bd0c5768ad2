"""How far two computations of the same logits are apart."""

import numpy as np


def logit_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """A typical row's distance from the reference, relative to the spread of its logits."""
    return float(np.median((found - wanted).std(-1) / np.maximum(wanted.std(-1), np.finfo(np.float32).tiny)))

"""What a watermarking server lets a request ask. The mark is in the sampler's choices, so some must be left."""

from collections.abc import Mapping
from typing import Any

from ovspec.sampling.options import DecodingOptions
from ovspec.serve.errors import ApiError

LEAST_TEMPERATURE = 0.5
LEAST_TOP_P = 0.8
LEAST_TOP_K = 10
MOST_MIN_P = 0.1


def marked(options: DecodingOptions, asked: Mapping[str, Any], key: int) -> DecodingOptions:
    """Past a limit, what the request `asked` is refused, and a default of the model's is brought within it."""
    temperature = options.temperature or (0 if "temperature" in asked else 1.0)  # OpenAI's default, for a greedy model
    within: dict[str, Any] = {
        "temperature": max(temperature, LEAST_TEMPERATURE),
        "top_p": max(options.top_p, LEAST_TOP_P),
        "top_k": options.top_k and max(options.top_k, LEAST_TOP_K),
        "min_p": min(options.min_p, MOST_MIN_P),
    }
    for name, value in within.items():
        if asked.get(name, value) != value:
            bound = "at most" if name == "min_p" else "at least"
            raise ApiError(400, f"This server watermarks, which needs a {name} of {bound} {value}.", name)
    return options.replace(watermark_key=key, **within)

"""The original model in PyTorch, as the reference."""

from pathlib import Path

import numpy as np
import torch
import transformers

from ovspec.bundles import room
from ovspec.bundles.config import ModelConfig
from ovspec.errors import ModelError, last_line
from ovspec.text.passages import Passage
from ovspec.utils import progress
from ovspec.utils.memory import available_memory
from ovspec.utils.quiet import quietly

_MEMORY_SHARE = 0.6  # of what is free, the most that weights in float32 may take


class OriginalScorer:
    def __init__(self, folder: Path, eos_ids: frozenset[int]) -> None:
        config = ModelConfig(folder)
        count = room.parameter_count(config.raw)
        room.check_memory(2 * count, "The original model")
        fits_in_float32 = 4 * count < _MEMORY_SHARE * available_memory()
        if not fits_in_float32:
            progress.log.warning("The original does not fit in memory as f32, so the figures include its own rounding.")
        loader = transformers.AutoModelForImageTextToText if config.has_vision else transformers.AutoModelForCausalLM
        try:
            with quietly():
                dtype = torch.float32 if fits_in_float32 else "auto"
                self._model = loader.from_pretrained(folder, dtype=dtype, trust_remote_code=False).eval()
        except (OSError, ValueError, RuntimeError) as error:
            raise ModelError(
                f"transformers cannot load {folder} ({last_line(error)}). Give --reference an fp16 bundle instead."
            ) from None
        self._model.generation_config = transformers.GenerationConfig()  # the model's own may have penalties
        self._eos_ids = eos_ids

    @torch.inference_mode()
    def continue_greedily(self, prompts: list[list[int]], count: int) -> list[list[int]]:
        longest = max(map(len, prompts))
        tokens = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        endings = {"eos_token_id": sorted(self._eos_ids) or None, "pad_token_id": 0}
        with quietly():
            written = self._model.generate(tokens, attention_mask=mask, max_new_tokens=count, **endings)
        return [self._to_its_end(answer) for answer in written[:, longest:].tolist()]

    @torch.inference_mode()
    def logits(self, passage: Passage) -> np.ndarray:
        count = len(passage.tokens) - passage.start
        output = self._model(torch.tensor([passage.tokens[:-1]]), use_cache=False, logits_to_keep=count)
        return output.logits[0, -count:].float().numpy()

    def close(self) -> None:
        del self._model

    def _to_its_end(self, answer: list[int]) -> list[int]:
        end = next((place for place, token in enumerate(answer) if token in self._eos_ids), len(answer))
        return answer[: end + 1]

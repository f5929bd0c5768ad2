"""llama.cpp as a case: greedy, with no speculation, through llama-cpp-python's thinnest layer."""

import time
from collections.abc import Sequence

import numpy as np

from ovspec.backends.kernels.threads import default_thread_count
from ovspec.bench.cases import Timing

_CONTEXT = 8192


class LlamaCpp:
    def __init__(self, gguf: str, eos_ids: frozenset[int], flash_attention: bool) -> None:
        import llama_cpp

        self.label = f"llama.cpp (flash attention {'on' if flash_attention else 'off'})"
        self._eos_ids = eos_ids
        threads = default_thread_count()
        self._model = llama_cpp.Llama(
            gguf, n_ctx=_CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
        )
        self._last_logits = lambda: llama_cpp.llama_get_logits_ith(self._model.ctx, -1)

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing:
        (unread,) = prompts
        tokens: list[int] = []
        arrivals: list[float] = []
        self._model.reset()
        started = time.perf_counter()
        while len(tokens) < new_tokens and (ignore_eos or not self._eos_ids.intersection(tokens[-1:])):
            self._model.eval(unread)
            unread = [int(np.ctypeslib.as_array(self._last_logits(), (self._model.n_vocab(),)).argmax())]
            tokens += unread
            arrivals.append(time.perf_counter() - started)
        return Timing([tokens], [arrivals], time.perf_counter() - started)


def all_logits(gguf: str, texts: Sequence[list[int]], flash_attention: bool) -> list[np.ndarray]:
    """For each text, a row for each of its tokens."""
    import llama_cpp

    threads = default_thread_count()
    model = llama_cpp.Llama(
        gguf,
        n_ctx=max(map(len, texts)),
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash_attention,
        logits_all=True,
        verbose=False,
    )
    found = []
    for text in texts:
        model.reset()
        model.eval(text)
        found.append(model.scores[: len(text)].copy())
    return found

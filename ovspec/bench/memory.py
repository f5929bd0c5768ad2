"""Peak memory, by sampling from a thread as llm_bench does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import psutil


@dataclass
class Memory:
    """MiB: this process's resident set, and what the whole system uses."""

    initial_rss: float
    initial_system: float
    rss: float
    system: float


def _now() -> tuple[float, float]:
    system = psutil.virtual_memory()
    return psutil.Process().memory_info().rss / 2**20, (system.total - system.available) / 2**20


@contextmanager
def watching_memory(interval: float) -> Iterator[Memory]:
    memory, done = Memory(*_now() * 2), threading.Event()

    def sample() -> None:
        rss, system = _now()
        memory.rss, memory.system = max(memory.rss, rss), max(memory.system, system)

    def watch() -> None:
        while not done.wait(interval):
            sample()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield memory
    finally:
        done.set()
        thread.join()
        sample()

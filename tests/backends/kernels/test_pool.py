"""The thread pool's sleeping and waking, with the operating system replaced so that the test picks the interleaving."""

import ctypes
import shutil

import pytest

from ovspec_native import build

pytest.importorskip("ziglang")

# One thread plays every part. The others act while it is inside `sleep_while_equal`.
OS = """
static void sleep_while_equal(_Atomic uint32_t *word, uint32_t value);
static int wake_ups;
static void wake_sleepers(_Atomic uint32_t *word) { wake_ups++; }
static void yield_core(void) {}
"""
SCENARIO = """
#include "pool.inc"

static Signal signal;

static void sleep_while_equal(_Atomic uint32_t *word, uint32_t value) {
    notify(&signal);  // the thread that made the last change was held up, and notifies only now
    wake_ups = 0;     // which reaches nobody, since this thread falls asleep just after it
    atomic_fetch_add(word, 1);
    notify(&signal);
}

EXPORT int wake_ups_for_the_next_change(void) {
    wait_for_change(&signal, 0);
    notify(&signal);  // with nobody asleep, this makes no system call
    return wake_ups;
}
"""


def test_a_late_waker_does_not_make_the_next_one_miss_a_sleeper(tmp_path, monkeypatch):
    for file in [*build.SOURCE.glob("*.h"), build.SOURCE / "cpu.c", build.SOURCE / "windows.c"]:
        shutil.copy(file, tmp_path)
    shutil.copy(build.SOURCE / "pool.c", tmp_path / "pool.inc")
    (tmp_path / "os.h").write_text(OS, encoding="utf-8")
    (tmp_path / "scenario.c").write_text(SCENARIO, encoding="utf-8")
    monkeypatch.setattr(build, "SOURCE", tmp_path)
    library = tmp_path / build.library_name("scenario")
    build.compile_library(library, "portable")
    assert ctypes.CDLL(str(library)).wake_ups_for_the_next_change() == 1

"""Decides who runs in a step, within one token budget and the room in the cache. No tensors here."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from ovspec.backends.runner import Runner, Slot
from ovspec.errors import InferenceError
from ovspec.pipelines.request import Job
from ovspec.speculation.chain import Track


@dataclass(slots=True)
class Work:
    job: Job
    slot: Slot
    count: int  # of the job's uncached tokens
    drafts: list[int] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.count + len(self.drafts)


class Scheduler:
    def __init__(self, runner: Runner, on_release: Callable[[Track], None]) -> None:
        self.running: list[Job] = []  # oldest first
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self._runner, self._on_release = runner, on_release
        self._budget = runner.prefill_chunk

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or any(not job.is_paused for job in self.running)

    def add(self, job: Job) -> None:
        if job not in self.running:
            self.waiting[job] = None

    def remove(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if job.track.slot is not None:
            self.running.remove(job)
            self._on_release(job.track)
            self._runner.release(job.track.slot)
            job.track.slot = None

    def plan(self) -> tuple[list[Work], int]:
        """This step's work without drafts, and the rows that are left for them."""
        if not self.has_work:
            return [], 0
        if self._reserve_or_preempt():
            self._admit()
        active = [job for job in self.running if not job.is_paused]
        spare = self._budget - len(active)
        kept_for_drafts = min(4 * (len(active) - 1), spare // 2)
        plan = []
        for job in active:
            assert job.track.slot is not None
            count = min(job.uncached, 1 + max(spare - kept_for_drafts, 0))
            unread = job.track.prompt_length - job.track.slot.length
            if unread > 1 and self._runner.reads_prompts_apart:
                count = min(count, unread) - (count == unread - 1)
                if count < 2:
                    continue
            spare -= count - 1
            plan.append(Work(job, job.track.slot, count))
        return plan, spare

    def fit_drafts(self, plan: list[Work], spare: int) -> bool:
        """Shed the drafts that the budget or the cache has no room for, before any request. Returns whether all fit."""
        all_fit = True
        for work in plan:
            extra = min(len(work.drafts), max(spare, 0))
            while extra and not self._runner.reserve(work.slot, work.slot.length + work.count + extra):
                extra -= 1
            all_fit &= extra == len(work.drafts)
            del work.drafts[extra:]
            spare -= extra
        return all_fit

    def _evict_paused(self) -> bool:
        """Their sessions and streams add them again when they go on."""
        paused = [job for job in self.running if job.is_paused]
        for job in paused:
            self.remove(job)
        return bool(paused)

    def _reserve_or_preempt(self) -> bool:
        """Give every running job room for its text, at the expense of the newest. Returns whether all had it."""
        all_had_room, index = True, 0
        while index < len(self.running):
            track = self.running[index].track
            assert track.slot is not None
            if self._runner.reserve(track.slot, len(track.tokens)):
                index += 1
                continue
            if self._evict_paused():
                index = 0
                continue
            all_had_room, newest = False, self.running[-1]
            self.remove(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
        return all_had_room or not self.running

    def _admit(self) -> None:
        # Prompts that would not start in this step wait, and so can reuse the prefix of those that do.
        due = sum(job.uncached for job in self.running if not job.is_paused)
        while self.waiting and due < self._budget:
            job = next(iter(self.waiting))
            slot = self._open(job.track) if len(self.running) < self._runner.max_sequences else None
            if slot is None:
                if self._evict_paused():
                    continue
                if self.running:
                    return  # they will make room
                del self.waiting[job]
                job.fail(
                    InferenceError(
                        "There is no memory left for the KV cache. Close other programs, or shorten the text."
                    )
                )
                continue
            del self.waiting[job]
            job.track.slot = slot
            if job.cached_prompt_tokens is None:
                job.cached_prompt_tokens = slot.length
            self.running.append(job)
            due += job.uncached

    def _open(self, track: Track) -> Slot | None:
        runner = self._runner
        slot = runner.open(track.tokens[:-1], track.salt)
        if slot and runner.reads_prompts_apart and slot.length == track.prompt_length - 1 > 0:
            runner.release(slot)  # the prompt's last row would have to go singly
            slot = runner.open(track.tokens[: slot.length], track.salt)
        if slot and not runner.reserve(slot, len(track.tokens)):
            runner.release(slot)
            return None
        return slot

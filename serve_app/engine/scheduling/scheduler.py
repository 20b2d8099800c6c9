"""Decide who runs in the next pass, and how many tokens each encodes."""

from bisect import insort
from collections.abc import Callable

from serve_app.engine.scheduling.kv_manager import KVManager
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.output import ScheduledRequest, SchedulerOutput
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.turns import take_turns
from serve_app.utils.fairness import FairQueue, newest_of_largest_share, who_gives_way


class Scheduler:
    def __init__(self, limits: SchedulerLimits, kv: KVManager) -> None:
        self.limits = limits
        self.kv = kv
        self.waiting: FairQueue[Request] = FairQueue()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0
        self._passes = 0
        self._out_of_pages: set[Request] = set()  # Until somebody finishes, these would only be preempted again.
        self._waiting_for: dict[Request, set[Request]] = {}  # who was running when a request first lacked pages
        self._suspects: list[Request] = []

    @property
    def is_isolating(self) -> bool:
        return bool(self._suspects)

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        self._out_of_pages.discard(request)
        self._waiting_for.pop(request, None)
        self.kv.forget_progress(request)
        if request in self.running:
            self._stop(request)
            self._out_of_pages.clear()
        if not self.running and not self.waiting:
            self.limits.reset()

    def schedule(self, after_admitting: Callable[[], None] = lambda: None) -> SchedulerOutput:
        self._admit()
        after_admitting()
        candidates = self.running
        if self._suspects:
            candidates = [self._suspects.pop(0)]
        active, longest_draft = take_turns([request for request in candidates if request.ready], self.limits)
        for request in active:
            self._secure_progress(request)
        active = [request for request in active if request in self.running]
        scheduled = [self._extend(request, end, longest_draft) for request, end in self._share_chunk(active).items()]
        return SchedulerOutput(scheduled, [copy for request in active for copy in self.kv.copies(request)])

    def advance(self, output: SchedulerOutput) -> None:
        """The pass is launched. Until then nothing is advanced, so a pass that fails can be scheduled again."""
        self._passes += 1
        for item in output.requests:
            self.kv.advance(item.request, item.encode)
            item.request.last_pass = self._passes
            item.request.checked = item.draft
        self.limits.succeeded()

    def keep_draft(self, request: Request, count: int) -> None:
        """These need not be encoded again, unless it has been preempted since. The next pass overwrites the rest."""
        count = min(count, request.checked)
        if count:
            self.kv.advance(request, count)
        request.checked = 0

    def relieve(self, failed: SchedulerOutput) -> bool:
        """Make the next pass need less working memory, if there is still a way."""
        drafting = [item for item in failed.requests if item.draft]
        if drafting:
            for item in drafting:
                item.request.longest_draft = item.draft // 2
            return True
        rows = sum(item.encode for item in failed.requests)
        rows += sum(item.request.lookahead for item in failed.requests if item.predict)
        prefill_rows = sum(item.encode for item in failed.requests if self.limits.is_chunked(item.request))
        shrunk = self.limits.shrink(len(failed.requests), prefill_rows, rows - prefill_rows)
        while len(self.running) > self.limits.batch_size:
            self._preempt(newest_of_largest_share(self.running))
        return shrunk

    def isolate(self, failed: SchedulerOutput) -> None:
        """Give each a pass alone, to find the one that fails."""
        self._suspects = [item.request for item in failed.requests]

    def _admit(self) -> None:
        passed_over: set[Request] = set()

        def is_eligible(request: Request) -> bool:
            return request not in passed_over and self._is_worth_starting(request)

        while candidates := self.waiting.next_of_each_owner(self.running, is_eligible):
            has_place = len(self.running) < self.limits.batch_size
            request = next((each for each in candidates if has_place or who_gives_way(each, self.running)), None)
            if request is None:
                return
            if not self._start(request):
                # Each try hashes a prompt, and they are repeated at every step.
                if len(passed_over) >= self.limits.batch_size or not self._may_be_overtaken(request):
                    return
                passed_over.add(request)

    def _may_be_overtaken(self, request: Request) -> bool:
        """Only until those that it first found running have gone, or a large request might wait for ever."""
        first_found = self._waiting_for.setdefault(request, set(self.running))
        return not first_found.isdisjoint(self.running)

    def _is_worth_starting(self, request: Request) -> bool:
        """Not while another request is encoding a prefix of this one, and will leave it in the cache."""
        wanted = [key for key in request.branch_keys if key not in self.kv.prefixes]
        if not wanted or not self.kv.prefixes.max_pages:
            return True
        for other in self.running:
            if not other.prefilling:
                continue
            coming = (key for key in other.branch_keys if key[0] > other.encoded)
            if any(key in wanted for key in coming):
                return False
        return True

    def _start(self, request: Request) -> bool:
        """Others give way to it only if that lets it start."""
        self.kv.attach(request)
        staying = list(self.running)
        donors = list[Request]()
        while staying and not self._fits(request, staying, donors):
            donor = who_gives_way(request, staying)
            if donor is None:
                self.kv.detach(request)
                return False
            staying.remove(donor)
            donors.append(donor)
        for donor in donors:
            self._preempt(donor)
        self._out_of_pages.discard(request)
        self._waiting_for.pop(request, None)
        self.waiting.serve(request)
        insort(self.running, request, key=lambda each: each.arrival)
        return True

    def _fits(self, request: Request, staying: list[Request], donors: list[Request]) -> bool:
        """Whether each could get to its next step. A request's limit is not reserved."""
        if len(staying) >= self.limits.batch_size or (request in self._out_of_pages and not donors):
            return False
        return sum(map(self.kv.pages_to_predict, [*staying, request])) <= self.kv.available_without(donors)

    def _secure_progress(self, request: Request) -> None:
        """Get pages for the least that it can do in a pass: one token, one image or one canvas."""
        end = self._chunk_end(request, 1) if request.unencoded else request.encoded + request.lookahead
        while request in self.running and not self.kv.grow(request, end):
            assert len(self.running) > 1, "the capacity was checked when the request came"
            victim = newest_of_largest_share(self.running)
            self._preempt(victim)
            self._out_of_pages.add(victim)

    def _share_chunk(self, active: list[Request]) -> dict[Request, int]:
        """Where each would like to stop encoding. Prompts get even shares, and pass on what they do not need."""
        ends = {request: len(request.tokens) for request in active if not self.limits.is_chunked(request)}
        rows_left = self.limits.prefill_chunk
        if ends:  # Prompts give way to streams that are running.
            rows_left //= 2
        prompts = sorted((request for request in active if request not in ends), key=lambda each: each.unencoded)
        for index, request in enumerate(prompts):
            share = max(rows_left // (len(prompts) - index), 1)
            ends[request] = self._chunk_end(request, share)
            rows_left -= ends[request] - request.encoded
        return ends

    def _extend(self, request: Request, end: int, longest_draft: int) -> ScheduledRequest:
        """Go as far as the pages allow without preempting anyone."""
        length = len(request.tokens)
        predict = end == length and self.kv.grow(request, length + request.lookahead)
        if not predict:
            end = self.kv.reach(request, end)
            if image := request.image_around(end):
                end = image.start
            self.kv.grow(request, end)
        elif request.draft_length:
            draft = min(request.draft_length, request.longest_draft, longest_draft)
            with_draft = self.kv.reach(request, length + draft)
            self.kv.grow(request, with_draft)
            return ScheduledRequest(request, end - request.encoded, predict, with_draft - length)
        return ScheduledRequest(request, end - request.encoded, predict)

    def _chunk_end(self, request: Request, count: int) -> int:
        end = request.encoded + min(count, request.unencoded)
        if image := request.image_around(end):
            return image.end
        return end

    def _preempt(self, request: Request) -> None:
        """Its decoder keeps its canvas, so once its tokens are encoded again it goes on as if nothing happened."""
        self._stop(request, keep_progress=True)
        self.preemptions += 1
        self.waiting.put_back(request)

    def _stop(self, request: Request, keep_progress: bool = False) -> None:
        self.running.remove(request)
        self._suspects = [each for each in self._suspects if each is not request]
        self.kv.detach(request, keep_progress)

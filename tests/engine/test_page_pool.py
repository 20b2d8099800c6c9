"""The scheduler and its pages under any mix of events, over a mock memory that remembers what each slot holds."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from serve_app.engine.scheduling.kv_manager import KVManager, pages_for
from serve_app.engine.scheduling.limits import SchedulerLimits
from serve_app.engine.scheduling.page_table import CacheGroup
from serve_app.engine.scheduling.request import Request
from serve_app.engine.scheduling.scheduler import Scheduler
from serve_app.jobs import DecodedImage, Job, PlacedImage

LONGEST = 40
CANVAS = 4
IMAGE = 6


class Machine(RuleBasedStateMachine):
    @initialize(
        sizes=st.tuples(st.integers(1, 4), st.integers(1, 7)),
        window=st.integers(1, 9),
        spare=st.integers(0, 20),
        for_prefixes=st.sampled_from([0, 8, 999]),
        batch=st.integers(1, 4),
        chunk=st.integers(1, 30),
    )
    def start(self, sizes, window, spare, for_prefixes, batch, chunk):
        groups = [CacheGroup(sizes[0], window), CacheGroup(sizes[1])]
        self.kv = KVManager(groups, pages_for(groups, LONGEST, CANVAS, IMAGE) + spare, for_prefixes)
        self.scheduler = Scheduler(SchedulerLimits(batch, chunk, 256), self.kv)
        self.limits = {}
        self.memory = {}
        self.writers = {}
        allocate = self.kv.pool.allocate

        def allocate_blank(count):
            pages = allocate(count)
            for page in pages:
                assert 0 <= page < self.kv.pool.size
                self.memory[page] = {}
                self.writers.pop(page, None)
            return pages

        self.kv.pool.allocate = allocate_blank

    @rule(
        owner=st.sampled_from("aab"),
        group=st.sampled_from(["", "x", "y"]),
        ending=st.lists(st.integers(0, 1), min_size=1, max_size=4),
        shared=st.sampled_from([0, 5, 14, 21]),
        reply=st.integers(1, 15),
        image=st.booleans(),
        choices=st.integers(1, 3),
    )
    def arrive(self, owner, group, ending, shared, reply, image, choices):
        tokens = [7] * shared + ending
        images = (PlacedImage(7, DecodedImage(b"", 0, 0, IMAGE, b"a")),) if image and shared > 13 else ()
        points = (5, shared, len(tokens))
        for _ in range(choices):
            job = Job(
                tokens, reply, branch_points=points, owner=owner, request_id=group and owner + group, images=images
            )
            request = Request(job)
            request.lookahead = CANVAS
            self.limits[request] = len(tokens) + reply
            self.scheduler.add(request)

    @precondition(lambda self: self.limits)
    @rule(data=st.data())
    def abort(self, data):
        self.leave(data.draw(st.sampled_from(list(self.limits))))

    @precondition(lambda self: self.limits)
    @rule(data=st.data())
    def wait_for_a_worker_or_come_back(self, data):
        data.draw(st.sampled_from(list(self.limits))).ready ^= True

    @rule(pages=st.integers(0, 9))
    def evict(self, pages):
        self.kv.prefixes.shrink_to(pages)

    @rule(remedy=st.sampled_from([Scheduler.relieve, Scheduler.isolate]))
    def fail_a_pass(self, remedy):
        if (output := self.run()).requests:
            remedy(self.scheduler, output)

    @rule(passes=st.integers(1, 6), written=st.integers(0, CANVAS), lookahead=st.sampled_from([CANVAS, CANVAS, 1, 0]))
    def step(self, passes, written, lookahead):
        for _ in range(passes):
            output = self.run()
            self.scheduler.advance(output)
            for request in (item.request for item in output.requests if item.predict):
                if count := written or not request.lookahead:
                    request.tokens.extend([request.arrival % 2] * count)
                    request.lookahead = lookahead
                if len(request.tokens) >= self.limits[request]:
                    self.leave(request)

    def run(self):
        """Like a layer: copy, then write every row, then read."""
        output = self.scheduler.schedule()
        for source, target in output.page_copies:
            self.memory[target] = dict(self.memory[source])
        for item in output.requests:
            request = item.request
            end = item.request.encoded + item.encode
            assert request.ready
            assert item.encode or (item.predict and request.lookahead)
            assert not request.image_around(end)
            assert not item.predict or end == len(request.tokens)
            for table in request.tables:
                for position in range(request.encoded, end + item.predict * request.lookahead):
                    page = table.page_at(position)
                    assert self.writers.setdefault(page, request) is request, "two owners wrote one page"
                    self.memory[page][position] = self.content(request, table, position) if position < end else "canvas"
        for item in output.requests:
            request = item.request
            for table in request.tables:
                first = max(request.encoded - table.group.window + 1, 0) if table.group.window else 0
                assert table.first <= first // table.group.page_size
                for position in range(first, request.encoded + item.encode):
                    assert self.memory[table.page_at(position)][position] == self.content(request, table, position)
        return output

    def content(self, request, table, position):
        images = [image.start for image in request.images if image.start <= position]
        return request.owner, table.group, request.tokens[: position + 1], images

    def leave(self, request):
        del self.limits[request]
        self.scheduler.remove(request)

    @invariant()
    def every_page_is_accounted_for(self):
        pool = self.kv.pool
        running = self.scheduler.running
        held = Counter(page for request in running for table in request.tables for page in table.pages)
        held.update(page for request in running for page in request.borrowed.values())
        cached = Counter(page for prefix in self.kv.prefixes for page in prefix.pages)
        assert held == pool._in_requests
        assert cached == pool._in_prefixes
        assert sorted([*pool._freed, *(held + cached)]) == list(range(pool._never_used))
        assert pool.cached_only == len(cached.keys() - held.keys())
        assert pool.cached_only <= self.kv.prefixes.max_pages
        assert not any(request.tables or request.borrowed for request in self.scheduler.waiting)
        assert Counter([*running, *self.scheduler.waiting]) == Counter(self.limits.keys())
        assert len(running) <= self.scheduler.limits.batch_size

    def teardown(self):
        """Whatever has happened, everyone can finish, and then the pool is whole again."""
        if not hasattr(self, "kv"):
            return
        for request in self.limits:
            request.ready = True
        for _ in range(100 * len(self.limits)):
            if self.limits:
                self.step(1, CANVAS, CANVAS)
        assert not self.limits
        self.kv.prefixes.shrink_to(0)
        assert self.kv.pool.free == self.kv.pool.size


TestPagePool = Machine.TestCase
TestPagePool.settings = settings(max_examples=300, stateful_step_count=50)

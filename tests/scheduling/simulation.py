"""A batcher, its instances and their callers, on a made-up clock. Times are in milliseconds."""

import heapq
import itertools
import random
from types import SimpleNamespace

from tests.scheduling.test_batcher import Bench
from tritoncore.policies.policy import NEVER
from tritoncore.policies.tuner import Tuner

MS = 1_000_000


class Simulation:
    """`model` gives a batch's time from its cost. Without `tuner`, the settings are fixed."""

    def __init__(self, model, *, cap=64, delay=0, instances=1, noise=0.05, seed=0, **how):
        self.bench = Bench(f"max_queue_delay_microseconds: {int(1000 * delay)}", cap, **how)
        self.bench.policy.set_instances(
            [SimpleNamespace(concurrency=1, is_pipelined=False)] * instances, 0
        )
        self.chance = random.Random(seed)
        self.draw_length = lambda: 1
        self.model = model
        self.answers = []
        """When each was given, and how long it took."""
        self.batches = []
        self._noise = noise
        self._free = instances
        self._events = []
        self._order = itertools.count()

    @classmethod
    def tuned(cls, model, target=0, **options):
        return cls(model, tuner=Tuner(target * MS or NEVER), **options)

    def callers(self, count, secs):
        """Each sends its next request soon after its answer."""
        for _ in range(count):
            self._after(self.chance.random(), self._arrive, self.bench.now + secs * 1000 * MS)
        return self._run(secs)

    def arrivals(self, per_second, secs):
        for _ in range(int(per_second * secs)):
            self._after(self.chance.random() * secs * 1000, self._arrive, 0)
        return self._run(secs)

    def _run(self, secs):
        """The rate of answers in the second half, and their latencies in order."""
        bench = self.bench
        end = bench.now + int(secs * 1000 * MS)
        while self._events and self._events[0][0] < end:
            bench.now, _, action, argument = heapq.heappop(self._events)
            action(argument)
            while self._free and (batch := bench.take()):
                self._start([bench.items[n] for n in batch])
            if self._free and bench.due < NEVER:
                self._after((bench.due - bench.now + 1) / MS, bool, None)
        bench.now = end
        latencies = sorted(took for at, took in self.answers if at >= end - secs * 500 * MS)
        return SimpleNamespace(rate=2 * len(latencies) / secs, latencies=latencies)

    def _after(self, delay, action, argument):
        at = self.bench.now + int(delay * MS)
        heapq.heappush(self._events, (at, next(self._order), action, argument))

    def _arrive(self, returns_until):
        self.bench.add(length=self.draw_length())
        self.bench.items[-1].returns_until = returns_until

    def _start(self, batch):
        self._free -= 1
        self.batches.append(batch)
        cost = len(batch) * max(item.length for item in batch)
        took = self.model(cost) * self.chance.lognormvariate(0, self._noise)
        self._after(took, self._finish, (batch, int(took * MS)))

    def _finish(self, run):
        batch, took = run
        now = self.bench.now
        self._free += 1
        self.bench.policy.note_run(batch, len(batch), took, False, now)
        for item in batch:
            self.answers.append((now, (now - item.accepted_ns) / MS))
            if now < item.returns_until:
                self._after(self.chance.uniform(0.2, 0.8), self._arrive, item.returns_until)

"""The batcher alone, on a made-up clock."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from google.protobuf import text_format

from tritoncore.config.schema import ModelConfig
from tritoncore.errors import ServingError
from tritoncore.policies.batcher import Batching, DynamicBatcher
from tritoncore.policies.policy import NEVER
from tritoncore.scheduling.model import guarded

US = 1000


class Item(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Bench:
    def __init__(self, batching="", max_rows=8, depth=2, **how):
        text = f'name: "m" max_batch_size: {max_rows} dynamic_batching {{ {batching} }}'
        self.dropped = []
        self.now = 0
        config = text_format.Parse(text, ModelConfig())
        self.policy = DynamicBatcher(
            config, lambda job, *_: self.dropped.append(job.n), Batching(depth=depth, **how)
        )
        self.items = []

    def add(self, rows=1, key=None, priority=0, timeout_us=0, deadline_us=0, length=1):
        item = Item(n=len(self.items), rows=rows, batching_key=key, accepted_ns=self.now)
        item.priority, item.timeout_us, item.length = priority, timeout_us, length
        item.deadline_ns, item.later_steps_ns = deadline_us and self.now + deadline_us * US, 0
        self.items.append(item)
        self.policy.add(item, self.now)
        self.tick(0)

    def tick(self, microseconds):
        self.now += microseconds * US
        self.policy.begin_round(self.now)
        self.policy.end_round(self.now)

    def take(self):
        self.policy.begin_round(self.now)
        jobs = self.policy.peek(None, self.now)
        if jobs:
            self.policy.start(None, jobs)
        self.due = self.policy.end_round(self.now)
        return [job.n for job in jobs]


def test_a_lone_request_waits_exactly_the_queue_delay():
    bench = Bench("max_queue_delay_microseconds: 100")
    bench.add()
    assert (bench.take(), bench.due) == ([], 100 * US)
    bench.tick(99)
    assert bench.take() == []
    bench.tick(1)
    assert (bench.take(), bench.due) == ([0], NEVER)


@pytest.mark.parametrize(
    ("waiting", "waited_us", "sizes"),
    [(3, 0, [2]), (7, 0, [4, 2]), (7, 100, [4, 2, 1]), (21, 100, [8, 8, 4, 1])],
)
def test_batches_have_a_preferred_size_or_under_overload_the_full_one(waiting, waited_us, sizes):
    bench = Bench("preferred_batch_size: [2, 4] max_queue_delay_microseconds: 100")
    for _ in range(waiting):
        bench.add()
    bench.tick(waited_us)
    assert [len(batch) for batch in iter(bench.take, [])] == sizes


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_only_full_batches_are_staged_and_only_to_the_depth(depth):
    bench = Bench(max_rows=2, depth=depth)
    bench.add()
    assert bench.policy.staged == 0
    for _ in range(9):
        bench.add()
    assert bench.policy.staged == depth


def test_staged_requests_obey_the_queue_policy():
    bench = Bench(
        """priority_levels: 2 default_priority_level: 2
        default_queue_policy { max_queue_size: 4 allow_timeout_override: true }""",
        max_rows=2,
    )
    for timeout_us in (0, 50, 0, 0):
        bench.add(timeout_us=timeout_us)
    assert bench.policy.staged == 2
    with pytest.raises(ServingError, match="max_queue_size"):
        bench.add()
    bench.tick(50)
    bench.policy.remove(bench.items[2], bench.now)
    bench.add(priority=1)
    assert (bench.dropped, bench.take(), bench.take()) == ([1], [5, 0], [3])


def test_a_delayed_request_goes_behind_its_level_but_ahead_of_the_next():
    bench = Bench(
        """priority_levels: 2 default_priority_level: 1
        default_queue_policy { timeout_action: DELAY allow_timeout_override: true }""",
        max_rows=1,
    )
    bench.add(timeout_us=10)
    bench.add(priority=2)
    bench.add()
    bench.tick(10)
    assert (list(iter(bench.take, [])), bench.dropped) == ([[2], [0], [1]], [])


def test_a_request_cannot_lengthen_the_default_timeout():
    bench = Bench(
        "default_queue_policy { default_timeout_microseconds: 10 allow_timeout_override: true }"
    )
    bench.add(timeout_us=500)
    bench.tick(10)
    assert bench.dropped == [0]


def test_a_rule_closes_a_batch_and_one_that_raises_runs_requests_singly():
    for rule, batches in (
        (lambda batch, job: len(batch) < 2, [[0, 1], [2]]),
        (lambda batch, job: 1 / 0, [[0], [1], [2]]),
    ):
        bench = Bench(rule=guarded(rule, "m"))
        for _ in range(3):
            bench.add()
        assert list(iter(bench.take, [])) == batches


@pytest.mark.parametrize("seed", range(60))
def test_staging_never_changes_what_an_instance_gets(seed):
    chance = random.Random(seed)
    batching = f"""
        preferred_batch_size: {chance.choice([[], [2], [3, 6], [8]])}
        max_queue_delay_microseconds: {chance.choice([0, 40])}
        priority_levels: 3 default_priority_level: 2
        default_queue_policy {{
          allow_timeout_override: true timeout_action: {chance.choice(["REJECT", "DELAY"])}
        }}"""
    plain, staged = benches = Bench(batching, depth=0), Bench(batching, depth=4)
    for _ in range(300):
        event, waiting = chance.random(), list(plain.policy)
        if event < 0.65:
            fields = chance.randint(1, 3), chance.random() < 0.1, chance.choice([0, 0, 0, 1, 3])
            timeout_us = chance.choice([0, 0, 60])
            for bench in benches:
                bench.add(*fields, timeout_us)
        elif event < 0.7 and waiting:
            number = chance.choice(waiting).n
            for bench in benches:
                bench.policy.remove(bench.items[number], bench.now)
        elif event < 0.8:
            for bench in benches:
                bench.tick(25)
        else:
            batch = plain.take()
            assert staged.take() == batch
            assert sum(plain.items[n].rows for n in batch) <= 8
            assert len({plain.items[n].batching_key for n in batch}) <= 1
    assert plain.dropped == staged.dropped


def test_a_batch_never_has_more_requests_than_rows_are_allowed():
    bench = Bench(max_rows=4)
    for _ in range(10):
        bench.add(rows=0)
    assert len(bench.policy.peek(None, 0)) == 4


def test_a_rule_whose_answer_is_not_a_truth_value_closes_the_batch():
    assert guarded(lambda batch, request: np.ones(2), "m")([], None) is False


def test_each_request_may_have_a_priority_level_of_its_own():
    bench = Bench("priority_levels: 1000000 default_priority_level: 1")
    levels = random.Random(0).sample(range(1, 10**6), 10_000)
    for level in levels:
        bench.add(priority=level)
    assert [item.priority for item in bench.policy] == sorted(levels)
    for item in bench.items:
        bench.policy.remove(item, 0)
    assert not bench.policy._queue.lines


def test_each_shape_has_a_line_and_the_oldest_head_goes_first():
    bench = Bench(max_rows=3)
    for key in "abacabab":
        bench.add(key=key)
    assert list(iter(bench.take, [])) == [[0, 2, 4], [1, 5, 7], [3], [6]]


def test_a_full_line_passes_one_that_waits_out_its_delay():
    bench = Bench("max_queue_delay_microseconds: 100", max_rows=2)
    for key in "abb":
        bench.add(key=key)
    assert (bench.take(), bench.take(), bench.due) == ([1, 2], [], 100 * US)
    bench.tick(100)
    assert bench.take() == [0]


def test_max_queue_size_counts_all_the_lines():
    bench = Bench("default_queue_policy { max_queue_size: 2 }")
    bench.add(key="a")
    bench.add(key="b")
    with pytest.raises(ServingError, match="Exceeds maximum queue size"):
        bench.add(key="c")


@pytest.mark.parametrize("seed", range(10))
def test_eight_lengths_fill_batches_and_a_rare_one_does_not_starve(seed):
    chance = random.Random(seed)
    bench = Bench(max_rows=32)
    sizes, added_at = [], []
    for turn in range(500):
        for _ in range(sizes[-1] if sizes else 64):
            bench.add(key="rare" if chance.random() < 0.002 else chance.randrange(8))
            added_at.append(turn)
        batch = bench.take()
        sizes.append(len(batch))
        assert turn - added_at[batch[0]] < 10  # Each other line goes before it once at most.
    assert np.mean(sizes) > 10


@pytest.mark.parametrize("seed", range(60))
def test_the_lines_act_as_one_sorted_list_of_requests(seed):
    chance = random.Random(seed)
    action = chance.choice(["REJECT", "DELAY"])
    bench = Bench(
        f"""priority_levels: 3 default_priority_level: 2
        default_queue_policy {{ allow_timeout_override: true timeout_action: {action} }}""",
        max_rows=4,
        depth=chance.choice([0, 3]),
    )
    bench.policy._overload.note_departure = lambda *_: None  # Overload has tests of its own.
    waiting, rejected = [], []
    for _ in range(400):
        event = chance.random()
        if event < 0.65:
            key, priority = chance.randrange(4), chance.choice([1, 2, 2, 2, 3])
            bench.add(chance.randint(1, 2), key, priority, chance.choice([0, 0, 60]))
            waiting.append(bench.items[-1])
            waiting[-1].delayed = False
        elif event < 0.7 and waiting:
            bench.policy.remove(waiting.pop(chance.randrange(len(waiting))), bench.now)
        elif event < 0.8:
            bench.tick(25)
            for item in sorted(waiting, key=lambda item: item.n):
                if item.timeout_us and not item.delayed and bench.now >= item.accepted_ns + 60 * US:
                    waiting.remove(item)
                    item.delayed = True
                    (waiting if action == "DELAY" else rejected).append(item)
        else:
            waiting.sort(key=lambda item: (item.priority, item.delayed))
            line = [item for item in waiting if item.batching_key == waiting[0].batching_key]
            batch = line[: np.searchsorted(np.cumsum([item.rows for item in line]), 4, "right")]
            assert bench.take() == [item.n for item in batch]
            waiting = [item for item in waiting if item not in batch]
        assert set(bench.policy) == set(waiting)
    assert bench.dropped == [item.n for item in rejected]

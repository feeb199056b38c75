import random
from collections import Counter

import pytest

from tests.scheduling.rig import echo, instances, value_of
from tests.support.waiting import wait_until
from tritoncore import Code, ServingError
from tritoncore.policies.rate_limiter import MAX_PASSES, Claim, RateLimiter
from tritoncore.settings import ResourceLimit


def limiter_of(*claims, given=()):
    limiter = RateLimiter(given)
    for claim in claims:
        limiter.register(claim, "instance")
    return limiter


def never(claim):
    return False


def needing(count=1, **resources):
    listed = " ".join(f'resources {{ name: "{r}" count: {n} }}' for r, n in resources.items())
    return instances(count, f"rate_limiter {{ {listed} }}")


def test_priority_two_gets_half_the_turns():
    claims = Claim({("r", 0): 1}, priority=1), Claim({("r", 0): 1}, priority=2)
    limiter, turns = limiter_of(*claims), Counter()
    for _ in range(300):
        turns[granted := limiter.grant(claims, never)] += 1
        limiter.release(granted)
    assert [turns[claim] for claim in claims] == [200, 100]


def test_resources_are_counted_by_device_unless_global():
    local = Claim({("r", 0): 1}), Claim({("r", 1): 1}), Claim({("r", 1): 1})
    shared = Claim({("g", None): 1}), Claim({("g", None): 1})
    limiter = limiter_of(*local, *shared, given=[ResourceLimit("r", 2, device=1)])
    granted = [limiter.grant([claim], never) is claim for claim in (*local, *shared)]
    assert granted == [True, True, True, True, False]
    with pytest.raises(ServingError, match="is global"):
        limiter.register(Claim({("g", 0): 1}), "odd")
    with pytest.raises(ServingError, match="needs 3 of the resource 'r'"):
        limiter.register(Claim({("r", 1): 3}), "greedy")


def test_small_work_passes_a_blocked_claim_for_a_while_and_nested_work_always():
    holder, small, large = Claim({("r", 0): 1}), Claim({("r", 0): 1}), Claim({("r", 0): 2})
    limiter = limiter_of(holder, small, large)
    limiter.grant([holder], never)
    for _ in range(MAX_PASSES):
        assert limiter.grant([large, small], never) is small
        limiter.release(small)
    assert limiter.grant([large, small], never) is None
    assert limiter.grant([large, small], lambda claim: claim is small) is small
    limiter.release(small), limiter.release(holder)
    assert limiter.grant([small, large], never) is large


@pytest.mark.parametrize("seed", range(20))
def test_limits_hold_and_nobody_starves(seed):
    chance = random.Random(seed)
    claims = [
        Claim(
            {(name, 0): chance.randint(1, 4) for name in chance.sample("abc", chance.randint(1, 3))}
        )
        for _ in range(7)
    ]
    limiter = limiter_of(*claims, given=[ResourceLimit(name, 4) for name in "abc"])
    running, last_run = [], dict.fromkeys(claims, 0)
    for now in range(600):
        while granted := limiter.grant([c for c in claims if c not in running], never):
            running.append(granted)
            last_run[granted] = now
        assert max(sum((Counter(c.needs) for c in running), Counter()).values()) <= 4
        limiter.release(running.pop(0))
        assert now - min(last_run.values()) < 100


def calling(rig, target):
    def run(requests):
        try:
            response = rig.send(target, value_of(requests[0]), parents=requests).read()
        except ServingError as error:
            return requests[0].fail(error)
        return requests[0].fail(response.error) if response.error else echo(requests)

    return run


def test_a_nested_call_passes_a_request_that_waits_for_its_callers_resource(rig):
    rig.model("caller", needing(oven=1), run=calling(rig, "helper"))
    rig.model("rival", needing(oven=1, tray=1))
    rig.model("helper", needing(tray=1))
    rig.start(rate_limit="execution_count")
    rig.send("helper", 0).values()  # So that it is the rival's turn, whichever loaded first.
    caller, rival = rig.occupy("caller"), rig.send("rival", 1)
    for number in range(MAX_PASSES):
        assert rig.send("helper", number).values() == [number]
    held_back = rig.send("helper", 99)
    assert (rig.pending("helper"), rig.pending("rival")) == (1, 1)
    rig.open_all()
    assert (caller.values(), rival.values(), held_back.values()) == ([0], [1], [99])


def test_a_call_that_needs_what_its_ancestors_hold_fails_at_once(rig):
    rig.model("a", run=calling(rig, "via"))
    rig.chain("via", "b")
    rig.model("b", run=calling(rig, "a"))
    rig.model("baker", needing(oven=1), run=calling(rig, "roaster"))
    rig.model("roaster", needing(oven=1))
    rig.start(rate_limit="execution_count")
    assert "a -> via -> b -> a" in rig.send("a", 1).error().message
    assert "(oven): baker -> roaster" in rig.send("baker", 1).error().message


def test_a_nested_call_is_cancelled_with_the_last_of_its_batch(rig):
    batching = "dynamic_batching { max_queue_delay_microseconds: 60000000 }"
    rig.model("caller", batching, max_batch=2, run=calling(rig, "busy"))
    rig.model("busy")
    rig.start()
    rig.occupy("busy")
    first, second = rig.send("caller", 1), rig.send("caller", 2)
    wait_until(lambda: rig.pending("busy") == 1)
    first.cancel()
    assert rig.pending("busy") == 1
    second.cancel()
    assert (first.error().code, second.error().code) == (Code.CANCELLED, Code.CANCELLED)
    assert rig.started("busy") == [0]


def test_a_call_back_to_the_caller_through_an_ensembles_first_step_fails_at_once(rig):
    rig.model("a", run=calling(rig, "via"))
    rig.chain("via", "a")
    rig.start()
    assert "a -> via -> a" in rig.send("a", 1).error().message


def test_an_execution_that_outlives_its_model_passes_its_resources_on(rig):
    rig.model("old", needing(oven=1))
    rig.model("next", needing(oven=1))
    control = {"model_control_mode": "explicit", "load_model": ["*"]}
    rig.start(rate_limit="execution_count", model_drain_timeout_secs=0, **control)
    abandoned, waiting = rig.occupy("old"), rig.send("next", 1)
    rig.server.unload_model("old")
    assert abandoned.error().code is Code.UNAVAILABLE
    rig.open_all()
    assert waiting.values() == [1]


def test_priority_shares_out_the_work_even_without_resources(rig):
    groups = [instances(1, f'name: "p{n}" rate_limiter {{ priority: {n} }}') for n in (1, 3)]
    rig.model("m", *groups)
    rig.start(rate_limit="execution_count")
    turns = Counter()
    for number in range(20):
        reader = rig.send("m", number)
        reader.values()
        instance = reader.call.execution.instance
        wait_until(lambda instance=instance: not instance.executions)
        turns[instance.group.name] += 1
    assert turns == {"p1": 15, "p3": 5}

"""Limits for a whole layout, and what the coordinator sends and logs about them."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron_ntp.layout.placement import Topology, place
from megatron_ntp.power.controller import OUT_OF_BUDGET, OUT_OF_RANGE, PowerController
from megatron_ntp.power.planner import PowerRange, boost_degraded, speed_at
from megatron_ntp.protocol.messages import GpuPower


def plan(topology, missing, budget=1.0, gpus=None):
    ranges = {r: PowerRange(500, 700) for r in range(topology.world_size) if r not in missing}
    return boost_degraded(topology, place(topology, missing), ranges | (gpus or {}), budget)


def by_eights(**shape):
    size = shape["tp"] * shape["pp"] * shape["dp"]
    return Topology(**shape, domains=[rank // 8 for rank in range(size)])


def test_the_dead_gpu_funds_its_group_and_a_parked_one_funds_the_other_stage():
    (boost,) = plan(by_eights(tp=8, pp=2, dp=2), {3})
    assert list(boost.limits.values()) == pytest.approx([500 * 8 / 7] * 14)
    assert boost.held_by == "budget"


def test_a_larger_budget_is_used_only_as_far_as_keeps_pace():
    (boost,) = plan(by_eights(tp=8, pp=1, dp=2), {3}, budget=1.3)
    assert [speed_at(w / 500) for w in boost.limits.values()] == pytest.approx([8 / 7] * 7)
    assert boost.held_by is None


def test_what_one_degraded_replica_cannot_use_goes_to_another_in_its_domain():
    boosts = plan(Topology(tp=8, pp=1, dp=3), {0, 8}, gpus={1: PowerRange(500, 500)})
    assert {(min(b.limits), round(max(b.limits.values())), b.held_by) for b in boosts} == {
        (1, 500, "range"),
        (9, 620, None),
    }


@given(st.data(), st.sampled_from([2, 4, 8, 16, 48]), st.floats(1, 1.2))
def test_no_domain_exceeds_its_budget_and_no_replica_its_need(data, domain_size, budget):
    topology = Topology(tp=4, pp=2, dp=6, domains=[r // domain_size for r in range(48)])
    layout = place(topology, data.draw(st.sets(st.integers(0, 47), min_size=1, max_size=8)))
    assume(layout)
    ranges = st.sampled_from([PowerRange(500, 700), PowerRange(400, 900), PowerRange(600, 640)])
    gpus = {rank: data.draw(ranges) for rank in range(48)}
    watts = {rank: gpus[rank].normal for rank in layout.active_ranks}
    for boost in boost_degraded(topology, layout, gpus, budget):
        watts |= boost.limits
    assert all(watts[rank] == gpus[rank].normal for rank in layout.healthy_ranks)
    assert all(gpus[r].normal <= w <= gpus[r].maximum + 1e-6 for r, w in watts.items())
    for replica in layout.degraded:
        speeds = [speed_at(watts[r] / gpus[r].normal) for group in replica for r in group]
        assert max(speeds) == pytest.approx(min(speeds))
        assert max(speeds) <= layout.healthy_degree / len(replica[0]) + 1e-9
    for first in range(0, 48, domain_size):
        ranks = range(first, first + domain_size)
        allowed = budget * sum(gpus[rank].normal for rank in ranks)
        assert sum(watts.get(rank, 0) for rank in ranks) <= allowed + 1e-6


class Rack:
    """Two groups of four in one domain, on agents of two GPUs. Rank 0 is dead."""

    def __init__(self, budget=1.0, **fields):
        self.events, self.limits = [], {}
        self.controller = PowerController(
            budget,
            lambda rank: rank // 2,
            lambda event, **fields: self.events.append({"event": event, **fields}),
            lambda agent, order: self.limits.update(
                {agent: {r: int(w) for r, w in order.watts.items()}}
            ),
        )
        self.report(range(1, 8), **fields)
        self.begin()

    def begin(self):
        topology = Topology(tp=4, pp=1, dp=2)
        self.controller.begin(topology, place(topology, {0}))

    def report(self, ranks, **fields):
        gpu = {"normal": 500, "ceiling": 700, "limit": 500, "enforced": 500, "cause": None}
        self.controller.hear([GpuPower(rank, **gpu | fields) for rank in ranks])
        self.controller.tick()

    def causes(self):
        return [event["cause"] for event in self.events if event["event"] == "power_capped"]


def test_one_hot_gpu_lowers_its_group_on_every_agent():
    rack = Rack()
    assert rack.limits == {0: {1: 666}, 1: {2: 666, 3: 666}}
    rack.report([3], ceiling=600, cause="hot")
    assert rack.limits == {0: {1: 600}, 1: {2: 600, 3: 600}}
    rack.report([3], ceiling=500, cause="hot")
    assert rack.limits == {0: {}, 1: {}}
    assert rack.causes() == [OUT_OF_BUDGET, "hot"]


def test_nothing_is_raised_between_layouts_and_the_same_layout_is_raised_anew():
    rack = Rack(budget=2)
    rack.controller.stop()
    rack.limits.clear()
    rack.report([1])
    assert not rack.limits
    rack.begin()
    assert rack.limits == {0: {1: 700}, 1: {2: 700, 3: 700}}
    assert rack.causes() == [OUT_OF_RANGE]


def test_an_obstacle_on_every_gpu_gets_one_line():
    rack = Rack(ceiling=500, cause="no permission")
    rack.controller.stop()
    rack.begin()
    assert (rack.causes(), rack.limits) == (["no permission"], {})


def test_only_changes_of_a_boost_are_logged():
    rack = Rack()
    for fields in ({"limit": 666, "enforced": 650}, {"limit": 666, "enforced": 650}, {}, {}):
        rack.report([1], **fields)
    logged = [(e["watts"], e["enforced_watts"]) for e in rack.events if e["event"] == "power"]
    assert logged == [([666], [650]), ([500], [500])]


def test_a_team_that_has_lost_a_whole_group_is_boosted_too():
    boosts = plan(by_eights(tp=1, pp=1, dp=16, team=8), {3}, budget=2)
    limits = {rank: watts for each in boosts for rank, watts in each.limits.items()}
    assert sorted(limits) == [0, 1, 2, 4, 5, 6, 7]
    assert [speed_at(watts / 500) for watts in limits.values()] == pytest.approx([8 / 7] * 7)

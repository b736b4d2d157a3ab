"""The planners, against brute force on tensors whose elements are their own global indices."""

from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megatron_ntp.layout import batch, experts, split, staging
from megatron_ntp.layout.batch import Pace
from megatron_ntp.layout.cuts import Cut, nearest_stage, stages_met
from megatron_ntp.layout.granularity import Granularity
from megatron_ntp.layout.groups import OwnGroups, RaggedRanks
from megatron_ntp.layout.placement import Topology, place, world_of
from megatron_ntp.layout.shards import Grid, Owner, ParamInfo, StageShards
from megatron_ntp.layout.transfers import Holding, shared_boxes, tp_rank_spans


def paces_of(speeds, granularity=batch.ANY_COUNT, bubble=0):
    """The first is a healthy team's, and so is any that is as fast."""
    return [Pace(1 / s, bubble / s, 1, granularity, s != speeds[0]) for s in speeds]


def elements(holding):
    whole = np.arange(holding.shape[0] * holding.shape[1]).reshape(holding.shape)
    indices = [i for start, stop in holding.spans for i in range(start, stop)]
    local = np.take(whole, np.array(indices, dtype=int), axis=holding.dim).ravel()
    return local[slice(*holding.window)] if holding.window else local


def positions(box):
    return [box.offset + r * box.stride + c for r in range(box.rows) for c in range(box.columns)]


@st.composite
def holdings(draw, shape, dim):
    cuts = sorted(draw(st.sets(st.integers(0, shape[dim]), min_size=2)))
    spans = draw(st.permutations(list(zip(cuts[::2], cuts[1::2], strict=False))))
    size = len(elements(Holding(shape, dim, spans)))
    window = tuple(sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size)))))
    return Holding(shape, dim, spans, draw(st.sampled_from([None, window])))


@given(st.data(), st.tuples(st.integers(1, 12), st.integers(1, 12)), st.integers(0, 1))
def test_shared_boxes_pair_up_each_common_element_once(data, shape, dim):
    a, b = data.draw(holdings(shape, dim)), data.draw(holdings(shape, dim))
    pairs = shared_boxes(a, b)
    from_a = [elements(a)[p] for box, _ in pairs for p in positions(box)]
    from_b = [elements(b)[p] for _, box in pairs for p in positions(box)]
    assert from_a == from_b
    assert sorted(from_a) == sorted(set(elements(a)) & set(elements(b)))


@given(st.integers(1, 8), st.integers(1, 9), st.integers(1, 16), st.integers(1, 3))
def test_heads_are_assigned_once_and_attend_with_their_own_kv_head(groups, per_group, degree, size):
    heads = groups * per_group
    assume(degree <= heads)
    shares = [split.head_share(heads, groups, degree, rank) for rank in range(degree)]
    assert [h for share in shares for h in range(*share.queries)] == list(range(heads))
    assert max(share.num_queries for share in shares) == -(-heads // degree)
    stored = [
        name
        for g in range(groups)
        for name in [*(("q", g * per_group + i) for i in range(per_group)), ("k", g), ("v", g)]
    ]
    for share in shares:
        index = share.kv_index()
        attended = np.repeat([share.groups[i] for i in index], share.num_queries // len(index))
        assert list(attended) == [h // per_group for h in range(*share.queries)]
        rows = [row for span in share.qkv_rows(size) for row in range(*span)]
        assert [stored[row // size] for row in rows[::size]] == [
            *(("q", h) for h in range(*share.queries)),
            *product("kv", share.groups),
        ]


@given(st.integers(1, 4), st.integers(1, 5), st.integers(1, 8))
def test_a_rank_gets_the_gates_of_its_own_heads(groups, per_group, degree):
    assume(degree <= groups * per_group)
    stored = []
    for group in range(groups):
        heads = range(group * per_group, (group + 1) * per_group)
        stored += [*product("qg", heads), *product("kv", [group])]
    for rank in range(degree):
        share = split.head_share(groups * per_group, groups, degree, rank)
        heads = range(*share.queries)
        held = [stored[row] for span in share.qkv_rows(1, is_gated=True) for row in range(*span)]
        assert held == [*product("q", heads), *product("kv", share.groups), *product("g", heads)]


@pytest.mark.parametrize(
    ("full", "bubble", "shrinks"), [(4, 0, True), (64, 0, True), (64, 40, False), (101, 0, False)]
)
def test_auto_shrinks_only_where_one_more_microbatch_costs_a_hundredth(full, bubble, shrinks):
    paces = paces_of([1.0] * 63 + [7 / 8], bubble=bubble)
    auto, other = (
        batch.counts_under(policy, 64 * full, full, paces)
        for policy in ("auto", "shrink" if shrinks else "exact")
    )
    assert auto == other and (sum(auto) < 64 * full) == shrinks


@given(
    st.integers(0, 400),
    st.integers(1, 9),
    st.dictionaries(st.integers(1, 300), st.integers(1, 50), max_size=4),
)
def test_steps_are_counted_as_megatron_would_take_them(samples, first, later):
    schedule, steps, consumed = [(0, first), *sorted(later.items())], 0, 0
    while consumed < samples:
        steps += 1
        consumed += [size for start, size in schedule if start <= consumed][-1]
    assert batch.steps_for(samples, schedule) == steps


@given(st.integers(1, 60000), st.integers(1, 72))
def test_ffn_and_vocabulary_are_covered_once_and_evenly(width, degree):
    assume(degree <= width)
    for span_of in (split.ffn_span, split.vocab_span):
        spans = [span_of(width, degree, rank) for rank in range(degree)]
        assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), width]
        assert max(stop - start for start, stop in spans) <= -(-width // degree) * 9 / 8


def test_real_widths_stay_aligned_for_tensor_cores():
    assert all(edge % 16 == 0 for rank in range(7) for edge in split.ffn_span(49152, 7, rank))
    assert split.vocab_slice_size(128256, 7) % 16 == 0


def test_more_ranks_than_heads_is_an_error():
    with pytest.raises(ValueError, match="cannot split 2 attention heads over 3"):
        split.head_share(2, 2, 3, 0)


@st.composite
def stages(draw, tp, dim, units):
    """One parameter somewhere in one bucket, over a random number of healthy replicas."""
    blocks, other = (
        draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)),
        draw(st.integers(1, 5)),
    )
    size = units * sum(blocks)
    shape = (other, size) if dim == 1 else (size, other)
    start, numel = draw(st.integers(0, 20)), size * other // (1 if dim is None else tp)
    grid, flat = Grid(tp, draw(st.integers(1, 5)), tp), (start, start + numel)
    param = ParamInfo("p", shape, dim, blocks, draw(st.booleans()), 0, flat, grid)
    bucket = start + numel + draw(st.integers(0, 20))
    return StageShards(tp * grid.replicas, [bucket], [param])


@given(st.data(), st.integers(2, 8), st.sampled_from([None, 0, 1]), st.integers(1, 3))
def test_reshard_routes_cover_each_element_as_often_as_they_must(data, tp, dim, units_per_rank):
    shards = data.draw(stages(tp, dim, tp * units_per_rank))
    param, degree, width = shards.params[0], data.draw(st.integers(1, tp - 1)), tp * units_per_rank
    received = Counter()
    for rank in range(degree):
        held = split.even_span(width, degree, rank)
        spans = split.fused_spans(split.Block(width, held, block) for block in param.blocks)
        spans = None if dim is None else spans
        mine = elements(Holding(param.shape, dim or 0, spans or [(0, param.shape[0])]))
        pulled = list(shards.routes(param, spans, shards.parameter_tp_ranks(param, rank)))
        assert sorted(p for r in pulled for p in positions(r.degraded)) == list(range(len(mine)))
        tp_ranks = shards.gradient_tp_ranks(param, rank, degree)
        pushed = list(shards.routes(param, spans, tp_ranks))
        for route in pulled + pushed:
            owned = elements(shards.holding(param, route.owner.tp_rank))
            assert list(owned[positions(route.healthy)]) == list(mine[positions(route.degraded)])
            assert set(positions(route.healthy)) <= set(
                range(*shards.window(param, route.owner[0]))
            )
        for owner in map(Owner._make, product(range(param.grid.replicas), range(tp))):
            seen_by_healthy = list(shards.routes(param, spans, tp_ranks, only=owner))
            assert seen_by_healthy == [route for route in pushed if route.owner == owner]
        for route in pushed:
            is_partial = dim is None and param.is_summed_over_tp
            place_of = rank if is_partial else route.owner.tp_rank
            received.update((place_of, p) for p in positions(route.healthy))
    places = degree if dim is None and param.is_summed_over_tp else tp
    assert received == Counter(product(range(places), range(param.flat[1] - param.flat[0])))


@given(st.data(), st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.integers(1, 4))
def test_a_new_healthy_layout_gets_each_element_once(data, old_tp, new_tp, new_dp):
    old = data.draw(stages(old_tp, data.draw(st.sampled_from([None, 0, 1])), 8))
    before = old.params[0]
    numel = (before.flat[1] - before.flat[0]) * (old_tp if before.dim is not None else new_tp)
    after = before._replace(flat=(3, 3 + numel // new_tp), grid=Grid(new_tp, new_dp, new_tp))
    new = StageShards(new_tp * new_dp, [after.flat[1] + 2], [after])
    for replica, tp_rank in product(range(new_dp), range(new_tp)):
        mine = new.holding(after, tp_rank, new.window(after, replica))
        filled = []
        for owner, boxes in old.overlaps(before, mine, old.parameter_tp_ranks(before, tp_rank)):
            source = elements(old.holding(before, owner.tp_rank, old.window(before, owner.replica)))
            for theirs, ours in boxes:
                filled += zip(positions(ours), source[positions(theirs)], strict=True)
        assert sorted(filled) == list(enumerate(elements(mine)))


def test_a_gated_matrix_is_two_ranges_on_each_tp_rank():
    assert tp_rank_spans(16, (1, 1), 4, 1) == [(2, 4), (10, 12)]
    assert tp_rank_spans(14, (4, 2, 1), 2, 1) == [(4, 8), (10, 12), (13, 14)]


@given(
    st.lists(st.integers(4, 8), min_size=1, max_size=3),
    st.integers(0, 5),
    st.integers(1, 4),
    st.booleans(),
)
def test_no_assignment_finishes_sooner(degrees, extra, pp, is_fine):
    speeds, total = [degree / 8 for degree in degrees], (len(degrees) + extra) * pp
    granularity = Granularity.of(pp, True).finer() if is_fine else Granularity.of(pp, True)

    def finish(counts):
        return max(count / speed for count, speed in zip(counts, speeds, strict=True))

    counts = batch.assign(total, [Pace(1 / s, granularity=granularity) for s in speeds])
    assert sum(counts) == total and all(map(granularity.allows, counts))
    allowed = [count for count in range(total + 1) if granularity.allows(count)]
    assignments = (each for each in product(allowed, repeat=len(speeds)) if sum(each) == total)
    assert finish(counts) == pytest.approx(min(map(finish, assignments)))


def test_one_slow_interleaved_pipeline_costs_the_others_few_microbatches():
    speeds, granularity = [1.0] * 127 + [0.75], Granularity.of(4, True)
    assert max(batch.assign(128 * 24, paces_of(speeds, granularity))) == 28
    assert max(batch.assign(128 * 24, paces_of(speeds, granularity.finer()))) == 25
    assert [granularity.finer().group_for(count) for count in (24, 25, 19)] == [4, 5, 5]


@given(st.lists(st.integers(4, 8), min_size=1, max_size=5), st.integers(1, 3), st.integers(2, 4))
def test_an_assignment_by_samples_has_each_once_and_is_never_slower(degrees, full, size):
    speeds, total = [degree / 8 for degree in degrees], full * len(degrees)
    whole, parts = (
        batch.counts_under("exact", total, full, paces_of(speeds), samples) for samples in (1, size)
    )
    paces = paces_of(speeds)
    assert batch.stretch(parts, paces, full) <= batch.stretch(whole, paces, full)
    shares = [batch.share_by_samples(parts, replica, size) for replica in range(len(speeds))]
    batches = [microbatch.samples for share in shares for microbatch in share.microbatches]
    assert [share.weight for share in shares] == pytest.approx(parts)
    assert all(batches) and [sample for each in batches for sample in each] == [
        *range(total * size)
    ]


@given(st.data(), st.sampled_from([1, 2, 4, 8]), st.integers(1, 3), st.integers(1, 4))
def test_placement_uses_live_ranks_once_and_keeps_groups_in_their_domains(data, tp, pp, dp):
    spares, domain = data.draw(st.integers(0, 2)), tp * data.draw(st.integers(1, 3))
    ranks = range(tp * pp * dp + spares)
    topology = Topology(
        tp=tp,
        pp=pp,
        dp=dp,
        spares=spares,
        min_tp=data.draw(st.integers(1, tp)),
        fallback_degrees=[d for d in range(1, tp) if tp % d == 0],
        domains=[rank // domain for rank in ranks],
    )
    missing = data.draw(st.sets(st.sampled_from(ranks), max_size=6))
    if (layout := place(topology, missing)) is None:
        assert len(missing) >= dp
        return
    active = layout.active_ranks
    assert len(active) == len(set(active)) == sum(layout.tp_sizes)
    assert not missing & set(active)
    assert tp % layout.healthy_degree == 0
    assert all(
        topology.min_tp <= len(replica[0]) < layout.healthy_degree for replica in layout.degraded
    )
    for replica in layout.healthy + layout.degraded:
        assert len({len(group) for group in replica}) == 1
        assert all(len({rank // domain for rank in group}) == 1 for group in replica)


@pytest.mark.parametrize(
    ("options", "missing", "tp_sizes"),
    [
        ({}, [], (4, 4, 4)),
        ({}, [0, 5], (3, 3, 4)),
        ({"min_tp": 3}, [0, 1], (0, 4, 4)),
        ({"spares": 1}, [5], (4, 4, 4)),
        ({"spares": 1, "domains": [0] * 8 + [1] * 5}, [5], (4, 3, 4)),
        ({"spares": 4, "domains": [r // 4 for r in range(16)]}, [0, 4, 5], (3, 4, 4)),
        ({}, [0, 4, 8], (4, 3, 2)),
        (
            {"domains": [r // 4 for r in range(12)], "fallback_degrees": [1, 2]},
            [0, 4, 8],
            (2, 2, 2),
        ),
        # Damage in two stages of two replicas ends up in one.
        ({"pp": 2, "dp": 2}, [0, 12], (3, 4, 4, 3)),
    ],
)
def test_the_ladder(options, missing, tp_sizes):
    topology = Topology(**{"tp": 4, "pp": 1, "dp": 3} | options)
    assert place(topology, missing).tp_sizes == tp_sizes


def test_a_loss_pairs_no_healthy_pipeline_anew():
    topology = Topology(tp=8, pp=2, dp=4)
    launched = place(topology, [])
    shrunk = place(topology, [0], launched)
    assert shrunk.healthy == launched.healthy[1:]
    assert shrunk.tp_sizes == (7, 8, 8, 8, 7, 8, 8, 8)
    assert place(topology, [], shrunk) == launched


def test_a_rank_whose_place_a_spare_has_taken_returns_as_a_spare():
    topology = Topology(tp=2, pp=1, dp=2, spares=1)
    patched = place(topology, [1], place(topology, []))
    assert place(topology, [], patched) == patched
    assert place(topology, [2], patched).healthy == (((0, 4),), ((3, 1),))


@given(st.data(), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.sampled_from([1, 2]))
def test_teams_keep_their_ranks_as_others_come_and_go_at_no_cost_in_gpus(data, tp, pp, team):
    dp, spares = team * data.draw(st.integers(2, 4)), data.draw(st.integers(0, 3))
    ranks, domain = range(tp * pp * dp + spares), tp * data.draw(st.sampled_from([1, 2, 100]))
    domains = [rank // domain for rank in ranks]
    topology = Topology(tp=tp, pp=pp, dp=dp, team=team, spares=spares, domains=domains)
    missing, before = set(), place(topology, [])
    for rank in data.draw(st.lists(st.sampled_from(ranks), max_size=8)):
        missing ^= {rank}
        fresh, layout = place(topology, missing), place(topology, missing, before)
        if fresh is None:
            assert layout is None
            return
        active = layout.active_ranks
        assert len(active) == len(set(active)) == sum(layout.tp_sizes) >= sum(fresh.tp_sizes)
        assert not missing & set(active)
        assert all(len({domains[r] for r in g}) == 1 for p in layout.healthy for g in p)
        untouched = {each for each in before.healthy_teams if not missing & set(world_of(each))}
        if not untouched <= set(layout.healthy_teams):
            assert layout == fresh and (spares or missing - {rank})
        before = layout


@pytest.mark.parametrize(
    ("options", "missing", "healthy", "degraded"),
    [
        ({"tp": 1, "dp": 8, "team": 4}, [1], [4, 5, 6, 7], [[0, 2, 3]]),
        ({"tp": 2, "dp": 4, "team": 2}, [1], [4, 5, 6, 7], [[2, 3, 0]]),
        # A loss in each team, and in the only team.
        ({"tp": 1, "dp": 8, "team": 4}, [1, 6], [0, 2, 3, 7], [[4, 5]]),
        (
            {"tp": 1, "dp": 8, "team": 8, "fallback_teams": [1, 2, 4]},
            [1],
            [0, 2, 3, 4],
            [[5, 6, 7]],
        ),
        # Context peers shrink together.
        ({"tp": 2, "dp": 4, "team": 2, "cp": 2}, [3], [4, 5, 6, 7], [[0, 2]]),
        ({"tp": 1, "dp": 8, "team": 4, "cp": 2}, [1], [4, 5, 6, 7], [[2, 3]]),
    ],
)
def test_the_ladder_for_teams(options, missing, healthy, degraded):
    layout = place(Topology(pp=1, **options), missing)
    assert (layout.healthy_ranks, list(map(world_of, layout.degraded_teams))) == (healthy, degraded)


@given(st.data(), st.sampled_from([1, 2, 4]), st.integers(1, 2), st.integers(1, 2))
def test_teams_use_live_ranks_once_and_healthy_ones_are_regular(data, tp, pp, cp):
    team, teams = cp * data.draw(st.sampled_from([1, 2, 4])), data.draw(st.integers(1, 3))
    sizes = [size for size in range(cp, team, cp) if team % size == 0]
    topology = Topology(tp=tp, pp=pp, dp=team * teams, cp=cp, team=team, fallback_teams=sizes)
    missing = data.draw(st.sets(st.integers(0, topology.world_size - 1), max_size=4))
    if (layout := place(topology, missing)) is None:
        assert len(missing) >= teams
        return
    active = layout.active_ranks
    assert len(active) == len(set(active)) == sum(layout.tp_sizes)
    assert not missing & set(active)
    assert set(layout.degrees[: len(layout.healthy)]) == {tp}
    assert len(layout.healthy) % layout.team == 0
    assert layout.has_nominal_shape(topology) or len(missing) >= teams
    for members in layout.teams:
        degrees = [len(replica[0]) for replica in members]
        assert degrees == [degree for degree in degrees[::cp] for _ in range(cp)]


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 12))
def test_each_experts_tokens_are_taken_once_and_each_rank_has_as_much(loads, ranks):
    hands = experts.assign(loads, ranks)
    for expert in range(len(loads)):
        spans = sorted(piece[1:] for hand in hands for piece in hand if piece.expert == expert)
        assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), 1]
    assert tuple(map(len, hands)) == experts.held_by_each(len(loads), ranks)
    for hand in hands:
        assert len({piece.expert for piece in hand}) == len(hand)
        assert sum(stop - start for _, start, stop in hand) == pytest.approx(len(loads) / ranks)


@pytest.mark.parametrize(
    ("loads", "ranks", "heaviest"),
    [
        ([9, 9, 1, 1, 1, 1, 1, 1], 3, 8),
        ([5, 9, 1, 7, 6, 2, 8, 5], 7, 8 + 9 / 7),
        ([4, 4, 3, 3, 2, 2], 3, 6),
    ],
)
def test_heavy_experts_are_kept_apart(loads, ranks, heaviest):
    hands = experts.assign(loads, ranks)
    taken = [sum(loads[e] * (stop - start) for e, start, stop in hand) for hand in hands]
    assert max(taken) == pytest.approx(heaviest)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 5), st.integers(1, 3))
def test_a_teams_ranks_run_equally_often_and_each_microbatch_once(counts, dp_size, quantum):
    for team, count in enumerate(counts):
        pace = Pace(1, 0, dp_size, Granularity.of(quantum, True), is_degraded=True)
        shares = [batch.share_of(counts, team, pace, rank, 1) for rank in range(dp_size)]
        real = [each.samples.start for s in shares for each in s.microbatches if each.weight]
        assert real == list(range(sum(counts[:team]), sum(counts[:team]) + count))
        (rounds,) = {len(share.microbatches) for share in shares}
        assert rounds >= quantum and 0 <= rounds - shares[0].weight < quantum


@given(st.integers(2, 4), st.integers(0, 3), st.integers(2, 5), st.data())
def test_a_healthy_pipeline_never_runs_a_filler(stages, longer, replicas, data):
    """It could not hide one from its routers. Ten microbatches once ran as eleven."""
    granularity = Granularity.of(stages, True, stages + longer)
    full = data.draw(st.integers(stages, 20).filter(granularity.allows))
    slower = data.draw(st.lists(st.sampled_from([1.0, 0.5]), max_size=replicas - 1))
    paces = paces_of([1.0, *sorted(slower, reverse=True)], granularity)
    counts = batch.assign(full * replicas, paces)
    assert sum(counts) == full * replicas
    for team, pace in enumerate(paces):
        share = batch.share_of(counts, team, pace, 0, 1)
        assert share.weight == counts[team]
        assert pace.is_degraded or len(share.microbatches) == counts[team] >= stages


@pytest.mark.parametrize("axes", ["tp", "cp", "pp", "dp-cp", "tp-cp", "tp-dp-cp", "tp-pp"])
def test_ragged_groups_are_megatrons_when_they_are_not_ragged(axes):
    from megatron.core.parallel_state import RankGenerator

    stock = RankGenerator(tp=3, ep=1, dp=2, pp=2, cp=2, order="tp-cp-ep-dp-pp")
    assert RaggedRanks([3] * 4, cp=2, pp=2).get_ranks(axes) == stock.get_ranks(axes)


@pytest.mark.parametrize("order", ["tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"])
@pytest.mark.parametrize("sizes", [{"cp": 2, "ep": 1}, {"cp": 1, "ep": 3}])
def test_a_ranks_own_groups_are_those_of_megatrons_that_it_is_in(order, sizes):
    from megatron.core.parallel_state import RankGenerator

    stock = RankGenerator(tp=2, dp=3, pp=2, order=order, **sizes)
    grid = dict(zip(stock.order.split("-"), stock.ordered_size, strict=True))
    for rank in range(stock.world_size):
        own = OwnGroups(grid, rank)
        for axes in ("tp", "cp", "ep", "pp", "dp", "dp-cp", "tp-dp-cp", "tp-pp", "tp-ep"):
            assert own.get_ranks(axes) == [g for g in stock.get_ranks(axes) if rank in g]
        assert own.get_ranks("tp-ep-pp") == stock.get_ranks("tp-ep-pp")


def test_ragged_groups():
    ranks = RaggedRanks([2, 1], cp=1, pp=2)
    assert ranks.get_ranks("tp") == [[0, 1], [2], [3, 4], [5]]
    assert ranks.get_ranks("pp") == [[0, 3], [1, 4], [2, 5]]


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30), st.integers(0, 8000))
def test_no_message_is_staged_over_one_that_is_still_in_use(sizes, budget):
    capacity = staging.ring_size(sizes, budget)
    assert capacity <= max(budget, *sizes)
    spans = []
    for size, (offset, follows) in zip(sizes, staging.ring(sizes, capacity), strict=True):
        assert offset + size <= capacity and follows <= len(spans)
        assert not any(
            max(start, offset) < min(stop, offset + size) for start, stop in spans[follows:]
        )
        spans.append((offset, offset + size))


@st.composite
def cuts_of(draw, layers):
    depth, virtual = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    count = depth * (virtual if depth > 1 else 1)
    edges = sorted(draw(st.lists(st.integers(0, layers), min_size=count - 1, max_size=count - 1)))
    return Cut(tuple(stop - start for start, stop in pairwise([0, *edges, layers])), depth)


@given(cuts_of(12), cuts_of(12))
def test_two_stages_meet_if_they_have_a_layer_in_common(ours, theirs):
    def stage_of_each_layer(cut):
        return [chunk % cut.depth for chunk, size in enumerate(cut.chunks) for _ in range(size)]

    met, back = stages_met(ours, theirs), stages_met(theirs, ours)
    pairs = {(stage, other) for stage, others in enumerate(met) for other in others}
    assert pairs == {(stage, other) for other, stages in enumerate(back) for stage in stages}
    assert pairs >= {*zip(*map(stage_of_each_layer, (ours, theirs)), strict=True), (0, 0)}
    assert nearest_stage(ours, theirs, ours.depth - 1) == theirs.depth - 1

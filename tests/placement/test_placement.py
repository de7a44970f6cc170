"""Which GPUs, CPUs and memory nodes a request gets."""

import itertools
import random
from dataclasses import replace

import pytest
from support import cards, machine, shared, write

from cwl_cuda import CwlCudaError, Gpu, Machine, load_machine, place
from cwl_cuda.hardware.machine import CpuLayout
from cwl_cuda.placement.cpus import choose_cpus, memory_nodes

PCIE = {"PIX": 13, "PXB": 12, "PHB": 10, "NODE": 9, "SYS": 6}


def rate(link):
    return PCIE.get(link) or 25 * int(link[2:])


def link_score(links, chosen):
    rates = [rate(links[a][b]) for a, b in itertools.combinations(chosen, 2)]
    return min(rates, default=0), sum(rates)


def made_up(count, link, node):
    links = tuple(
        tuple("X" if a == b else link(min(a, b), max(a, b)) for b in range(count))
        for a in range(count)
    )
    return Machine(
        gpus=tuple(Gpu(index=n, uuid=f"GPU-{n}", numa_node=node(n)) for n in range(count)),
        links=links,
    )


def test_pack_equals_brute_force_on_every_uneven_published_matrix():
    machines = [load_machine(path) for path in sorted(shared("topologies").glob("*.txt"))]
    uneven = [m for m in machines if len({link for row in m.links for link in row}) > 2]
    cases = 0
    for each in uneven:
        for size in range(1, len(each.gpus) + 1):
            for free, count in itertools.product(
                itertools.combinations(each.pool, size), range(1, size + 1)
            ):
                chosen = place(each, count, free=free).indices
                best = max(
                    link_score(each.links, other) for other in itertools.combinations(free, count)
                )
                assert set(chosen) <= set(free) and link_score(each.links, chosen) == best
                cases += 1
    assert len(uneven) >= 9 and cases > 6000


@pytest.mark.parametrize("seed", range(40))
def test_both_policies_equal_brute_force_down_to_their_last_tie_break(seed):
    chance = random.Random(seed)
    kinds = [chance.randrange(5) for _ in range(10)]  # GPUs of one kind are alike, as on real hosts
    table = {
        pair: chance.choice(["NV2", "NV1", "PIX", "SYS"])
        for pair in itertools.product(range(5), repeat=2)
    }
    each = made_up(
        10, lambda a, b: table[min(kinds[a], kinds[b]), max(kinds[a], kinds[b])], lambda n: n % 3
    )
    free = sorted(chance.sample(range(10), 8))
    busy = set(range(10)) - set(free)

    def between(chosen, others):
        return sum(rate(each.links[a][b]) for a in chosen for b in others if b not in chosen)

    def nodes(chosen):
        return len({n % 3 for n in chosen})

    rules = {
        "pack": lambda c: (*(-x for x in link_score(each.links, c)), nodes(c), between(c, free)),
        "spread": lambda c: (
            -nodes(c),
            link_score(each.links, c)[1],
            sum(a % 3 == b % 3 for a in c for b in busy),
            between(c, busy),
        ),
    }
    for (policy, rule), count in itertools.product(rules.items(), range(1, 8)):
        assert place(each, count, free=free, policy=policy).indices == min(
            itertools.combinations(free, count), key=rule
        )


def test_two_pairs_on_two_sockets(cli):
    pairs = load_machine(machine())
    assert place(pairs, 2).indices == (0, 1)
    assert place(pairs, 2, free=[1, 2, 3]).uuids == ("GPU-c", "GPU-d")
    assert place(pairs, 1, free=[1, 2, 3]).indices == (1,)
    assert place(pairs, 2, policy="spread").numa_nodes == (0, 1)
    assert place(pairs, 1, free=[1, 2, 3], policy="spread").indices == (2,)
    assert place(pairs, 2, free=[1, 2, 3], policy="first").indices == (1, 2)
    printed = cli("place", "--simulate", machine(), "-n", 2, "--busy", 0, "--json").json
    right = {
        "indices": [2, 3],
        "uuids": ["GPU-c", "GPU-d"],
        "cpus": "8-15",
        "numa_nodes": [1],
        "weakest_link": "PHB",
    }
    assert right.items() <= printed.items()
    explained = cli("place", "--simulate", machine(), "-n", 2, "--busy", 0).out
    assert (
        "weakest link PHB" in explained and "The first free, [1, 2]: weakest link SYS" in explained
    )


def test_large_machines_are_exact_by_symmetry_or_say_that_they_are_not(cli):
    switch = made_up(72, lambda a, b: "NV18", lambda n: n // 2)
    assert place(switch, 6, free=range(1, 72)).indices == (2, 3, 4, 5, 6, 7)
    assert len(place(switch, 36, policy="spread").numa_nodes) == 36
    islands = made_up(32, lambda a, b: "NV12" if a // 8 == b // 8 else "SYS", lambda n: n // 8)
    assert place(islands, 6, free=[n for n in range(32) if n not in (0, 1, 2, 17)]).indices == (
        16,
        18,
        19,
        20,
        21,
        22,
    )
    hidden = {3, 9, 14, 20, 27, 33}
    rough = made_up(
        40,
        lambda a, b: "NV4" if {a, b} <= hidden else random.Random(40 * a + b).choice([*PCIE]),
        lambda n: 0,
    )
    path = write(
        "m.json", {"gpus": [{"uuid": gpu.uuid} for gpu in rough.gpus], "links": rough.links}
    )
    printed = cli("place", "--simulate", path, "-n", 6, "--json").json
    assert (set(printed["indices"]), printed["exact"]) == (hidden, False)
    assert "bounded search" in cli("place", "--simulate", path, "-n", 6).out


@pytest.mark.parametrize("seed", range(10))
def test_growing_a_set_is_exact_where_all_links_are_alike(seed):
    chance = random.Random(seed)
    homes = [chance.randrange(7) for _ in range(22)]
    each, free = made_up(22, lambda a, b: "NV18", homes.__getitem__), chance.sample(range(22), 18)
    busy = [homes[n] for n in range(22) if n not in free]
    rules = {
        "pack": lambda c: len({homes[n] for n in c}),
        "spread": lambda c: (-len({homes[n] for n in c}), sum(busy.count(homes[n]) for n in c)),
    }
    for (policy, rule), count in itertools.product(rules.items(), (1, 3, 4, 15)):
        chosen = place(each, count, free=free, policy=policy).indices
        assert rule(chosen) == min(map(rule, itertools.combinations(free, count)))


def test_unknown_links_mean_first_free_with_a_warning(cli):
    result = cli("place", "--simulate", machine(6), "-n", 2, "--busy", 0, "--json")
    assert (result.json["indices"], result.json["weakest_link"], result.warnings) == (
        [1, 2],
        None,
        1,
    )


@pytest.mark.parametrize(
    "answer", [[0], [0, 0], [0, 1], [1, 2, 3], None, "12", [1.0, 2.0], ZeroDivisionError()]
)
def test_a_policys_wrong_answer_is_refused(answer):
    def policy(machine, candidates, count):
        if isinstance(answer, Exception):
            raise answer
        return answer

    with pytest.raises(CwlCudaError, match=r"the GPU policy 'policy' .* Fix the policy"):
        place(load_machine("pcie-2socket"), 2, free=[1, 2, 3], policy=policy)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["-n", 5], "only 4 GPUs"),
        (["-n", 3, "--busy", "0,1"], "2 free GPUs"),
        (["-n", -1], "whole number"),
        (["--busy", 7], "no GPU 7"),
        (["--busy", "x"], "--busy"),
        (["--gpu-policy", "best"], "first, pack"),
        (["--cpu-binding", "far"], "--cpu-binding"),
    ],
)
def test_impossible_requests(cli, options, words):
    assert cli("place", "--simulate", "pcie-2socket", *options).refused(words)


def test_near_widens_node_by_node():
    dgx = load_machine("dgx-a100")
    assert [len(place(dgx, 1, cores=cores).cpus) for cores in (1, 32, 33, 999)] == [32, 32, 64, 256]
    assert place(dgx, 1, cpu_binding="none").cpus == ()


def with_layout(**layout):
    """Return the host of tests/engines/qemu-numa.sh: node 2 has no memory, and node 3 no CPUs."""
    nodes = {0: frozenset({0, 1}), 1: frozenset({2, 3}), 2: frozenset({4}), 3: frozenset()}
    known = {
        "nodes": nodes,
        "distances": {2: {0: 30, 1: 12, 2: 10, 3: 11}},
        "memory_nodes": frozenset({0, 1, 3}),
        "allowed": frozenset(range(5)),
    }
    each = Machine(
        gpus=tuple(Gpu(index=n, uuid=f"GPU-{n}", numa_node=n, cpus=nodes[n]) for n in range(3))
    )
    return replace(each, layout=CpuLayout(**known | layout))


def test_exclusive_takes_whole_cores_next_to_each_gpu():
    threads = with_layout(siblings=dict.fromkeys((0, 1), frozenset({0, 1})))
    assert choose_cpus(threads, [0], "exclusive", 1) == {0, 1}
    assert choose_cpus(threads, [0], "exclusive", 1, frozenset({0, 1})) is None
    assert choose_cpus(threads, [0], "exclusive", 2) == {0, 1, 2}
    assert choose_cpus(with_layout(), [0, 1], "exclusive", 2) == {0, 2}


def test_strict_memory_copes_with_odd_nodes():
    host = with_layout()
    assert memory_nodes(host, [0], frozenset({0, 1})) == {0, 3}
    assert memory_nodes(host, [2], frozenset({4})) == {1, 3}
    assert memory_nodes(with_layout(memory_nodes=frozenset({0})), [1], frozenset({2})) == {0}
    assert memory_nodes(host, [0], frozenset()) == set()


@pytest.mark.parametrize("links", [True, False])
def test_pack_leaves_the_large_cards_free(links):
    host = load_machine(cards(80, 40, 80, 40))
    host = replace(host, gpus=tuple(replace(gpu, numa_node=0) for gpu in host.gpus))
    host = host if links else replace(host, links=None)
    assert (place(host, 1).indices, place(host, 2).indices) == ((1,), (1, 3))


@pytest.mark.parametrize(
    ("policy", "chosen", "reason"), [("pack", 1, "least memory"), ("spread", 0, "come first")]
)
def test_place_says_how_it_chose_when_the_links_are_unknown(cli, policy, chosen, reason):
    gpus = [{"uuid": f"GPU-{size}", "memory_mib": size} for size in (81920, 16384)]
    path = write("machine.json", {"version": 1, "gpus": gpus})
    found = cli("place", "--simulate", path, "--gpu-policy", policy, "--json").json
    assert found["indices"] == [chosen] and reason in found["why"][1]

"""Random sequences of socket calls give the same results on both networks.

COMPLIANCE_SEEDS=FIRST-LAST runs other seeds, or more. A failure shows the sequence, reduced to what is needed.
"""

import os

import pytest

from compliance.sequences import generate, interpreter

FIRST, LAST = map(int, os.environ.get("COMPLIANCE_SEEDS", "0-199").split("-"))
BATCH = 50


def compare(machines, sequence):
    """Gives the first difference if there is one, and each network's count of switched connects."""
    for machine in machines:
        machine.send(sequence)
    (stock, stock_switches), (fast, fast_switches) = (machine.result() for machine in machines)
    assert not stock_switches
    for step, (want, got) in enumerate(zip(stock, fast, strict=True)):
        if changes := [f"{key}: stock {want[key]}, bypass {got[key]}" for key in want if want[key] != got[key]]:
            return (step, changes), fast_switches
    return None, fast_switches


def shrink(machines, sequence):
    for step in reversed(range(len(sequence))):
        if compare(machines, shorter := sequence[:step] + sequence[step + 1 :])[0]:
            sequence = shorter
    return sequence


@pytest.fixture(scope="module")
def machines(pair):
    return [box.serve(interpreter) for box in pair]


@pytest.mark.parametrize("first", range(FIRST, LAST + 1, BATCH))
def test_same_results(machines, first):
    seeds, switched = range(first, min(first + BATCH, LAST + 1)), 0
    for seed in seeds:
        sequence = generate(seed)
        difference, count = compare(machines, sequence)
        if difference:
            sequence = shrink(machines, sequence[: difference[0] + 1])
            _, changes = compare(machines, sequence)[0] or difference
            pytest.fail("\n".join([f"seed {seed}:", *map(str, sequence), *changes]), pytrace=False)
        switched += count
    assert switched >= len(seeds)

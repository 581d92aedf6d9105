"""A quick sample of `benchmarks.accuracy`."""

import ast

import pytest

from benchmarks.accuracy import score
from benchmarks.programs import generate


@pytest.mark.job
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 7, 12))]
)
def test_a_generated_fault_is_named_and_its_twin_left_alone(seed):
    miss, alarm = score(generate(seed))
    assert miss is None, miss.stderr
    assert alarm is None, alarm.stderr


def test_every_program_parses_and_differs_from_its_twin():
    for program in map(generate, range(200)):
        for text in (*program.faulty.values(), *program.healthy.values()):
            ast.parse(text)
        assert program.causes
        assert program.faulty != program.healthy

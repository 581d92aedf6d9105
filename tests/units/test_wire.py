"""What the probe makes of an all-to-all's split sizes."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from whyhang.probe.layout import BALANCE_MODULUS
from whyhang.probe.wire import balance


def fits(sent, expected):
    """In both, row n has what rank n sends to each rank."""
    received = [list(column) for column in zip(*expected, strict=True)]
    return (
        sum(balance(me, sent[me], received[me]) for me in range(len(sent))) % BALANCE_MODULUS == 0
    )


def tables(ranks):
    row = st.lists(st.integers(0, 2**34), min_size=ranks, max_size=ranks)
    return st.lists(row, min_size=ranks, max_size=ranks)


@given(st.integers(1, 8).flatmap(tables))
def test_splits_that_match_fit(table):
    assert fits(table, table)


def test_no_other_way_to_share_out_the_same_rows_fits():
    shares = [[4 * first, 4 * (8 - first)] for first in range(9)]
    for sent, expected in itertools.permutations(itertools.product(shares, repeat=2), 2):
        assert not fits(sent, expected), (sent, expected)

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxq import OptionError, Scheme
from mlxq.plan.budget import Choice, allocate, parse_size
from mlxq.plan.rules import Rule

layers = st.lists(
    st.builds(Choice, st.just(Scheme()), st.integers(1, 60), st.integers(0, 99)),
    min_size=1,
    max_size=4,
)


@given(st.lists(layers, min_size=1, max_size=5), st.integers(1, 200), st.integers(0, 30))
def test_the_allocation_is_the_best_of_all_that_fit(choices, least, slack):
    fitting = [
        each for each in product(*choices) if least <= sum(c.nbytes for c in each) <= least + slack
    ]
    chosen = allocate(dict(enumerate(choices)), least, least + slack)
    assert (chosen is None) == (not fitting)
    if chosen:
        assert least <= sum(c.nbytes for c in chosen.values()) <= least + slack
        assert sum(c.loss for c in chosen.values()) == min(
            sum(c.loss for c in each) for each in fitting
        )


@pytest.mark.parametrize(
    ("text", "size"), [("5GB", 5e9), ("1.5 gib", 1.5 * 2**30), ("700M", 7e8), (123, 123)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "0", "5 bits", "1,5GB"])
def test_what_is_no_size(text):
    with pytest.raises(OptionError, match="such as 5GB"):
        parse_size(text)


def test_patterns_match_whole_segments():
    paths = ["layers.1.mlp.gate", "layers.1.mlp.gate_proj", "layers.11.mlp.gate"]
    assert Rule("layers.1", None).matching(paths) == paths[:2]
    assert Rule("gate", None).matching(paths) == paths[::2]
    assert Rule("*_proj", None).matching(paths) == paths[1:2]

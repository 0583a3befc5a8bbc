"""What goes into an `ArrayStore` comes out, wherever the budget puts it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from stepcell.runtime.io.store import ArrayStore

ARRAYS = arrays.arrays(st.sampled_from(["f4", "i8", "u1", "?"]), arrays.array_shapes(min_dims=0, min_side=0))


@given(st.lists(st.lists(ARRAYS, max_size=3), max_size=6), st.integers(0, 300))
def test_arrays_come_back_and_memory_stays_within_the_budget(tmp_path_factory, entries, budget):
    store = ArrayStore(budget, tmp_path_factory.getbasetemp() / "store")
    for key, entry in enumerate(entries):
        store[key] = [array.T for array in entry]
    for key, entry in reversed(list(enumerate(entries))):
        for found, array in zip(store[key], entry, strict=True):
            np.testing.assert_array_equal(found, array.T, strict=True)
    in_memory = [
        x for key in range(len(entries)) for x, y in zip(store[key], store[key], strict=True) if x is y
    ]
    assert sum(array.nbytes for array in in_memory) <= budget

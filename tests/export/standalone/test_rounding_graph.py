"""The integer operators, against Python's own doubles."""

import itertools

import numpy as np
from onnx import TensorProto, helper

from edge_uq.backends.onnx_runtime import CPU, open_session
from edge_uq.export.graph.editing import Builder, as_model
from edge_uq.export.standalone.rounding_graph import rounded_product, walk_residues
from edge_uq.export.standalone.values import Value


def as_function(build):
    graph = helper.make_graph([], "g", [helper.make_tensor_value_info(n, TensorProto.INT64, None) for n in "abc"], [])
    builder = Builder(graph, "op")
    made = build(*(Value(builder, name, is_float=False) for name in "abc"))
    graph.output.append(helper.make_tensor_value_info(made.name, TensorProto.INT64, None))
    session = open_session(as_model(graph).SerializeToString(), CPU)
    return lambda *values: session.run(None, {n: np.array(v) for n, v in zip("abc", values, strict=True)})[0]


def test_a_half_goes_the_way_that_it_does_in_python():
    cases = np.random.default_rng(0).integers(1, 2**14 + 1, (2000, 3)).tolist()
    for target, frame in itertools.product((24, 160, 224, 299, 1000), range(2, 2**14 + 1, 6)):
        halves = np.flatnonzero(2 * np.arange(frame) * target % (2 * frame) == frame).tolist()
        cases += [(side, target, frame) for side in halves[-3:]]
        cases += [(side, frame, target) for side in (3, 15, target // 4) if 2 * side * frame % (2 * target) == target]
    sides, above, below = np.array([case for case in cases if 1 < case[0] * case[1] / case[2] <= 2**14]).T
    expected = np.rint(sides * (above / below))
    assert (expected != np.rint(sides * above / below)).sum() > 100
    np.testing.assert_array_equal(as_function(rounded_product)(sides, above, below), expected)


def test_a_walk_falls_short_of_an_edge_where_it_does_in_doubles():
    count, rng, shortfalls = 300, np.random.default_rng(0), 0
    residues = as_function(lambda *operands: walk_residues(*operands, count))
    for _ in range(1500):
        steps, length = int(rng.choice([3, 24, 45, 160, 224, 299, 300])), 2 * int(2 ** rng.uniform(0, 12))
        start = int(rng.choice([0, 0, 1, 3, rng.integers(100), rng.integers(8000)]))
        walked = np.cumsum([start + length / steps / 2, *[length / steps] * (steps - 1)])
        whole, rest = np.divmod((2 * np.arange(steps) + 1) * length, 2 * steps)
        short = (walked < start + whole)[rest == 0]
        np.testing.assert_array_equal((residues(start, length, steps)[:steps] < 0)[rest == 0], short)
        shortfalls += short.sum()
    assert shortfalls > 100

"""A graph's tensors as Python values, so that a formula in ONNX reads as it does in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from edge_uq.export.graph.editing import Builder


def _arithmetic(operator: str, reflected: bool = False) -> Callable[["Value", "Value | ArrayLike"], "Value"]:
    def method(value: "Value", other: "Value | ArrayLike") -> "Value":
        if value.is_float and not isinstance(other, Value):
            other = np.asarray(other, float)
        return op(operator, other, value) if reflected else op(operator, value, other)

    return method


def _reduction(operator: str) -> Callable[["Value"], "Value"]:
    return lambda value: op(operator, value.reshape(-1))


class Value:
    """One tensor. Each operator adds a node to its graph. A reduction takes all of it, and gives (1,)."""

    # An array on the left of an operator then leaves the work to this class.
    __array_ufunc__ = None

    def __init__(self, builder: Builder, name: str, is_float: bool) -> None:
        self.builder, self.name, self.is_float = builder, name, is_float

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", reflected=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", reflected=True)
    __matmul__, __rmatmul__ = _arithmetic("MatMul"), _arithmetic("MatMul", reflected=True)
    # Div is exact for floats. For integers it rounds towards zero, and not down as Python does.
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", reflected=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __lt__, __le__ = _arithmetic("Less"), _arithmetic("LessOrEqual")
    __gt__, __ge__ = _arithmetic("Greater"), _arithmetic("GreaterOrEqual")
    __and__, __or__, equals = _arithmetic("And"), _arithmetic("Or"), _arithmetic("Equal")
    at_least, at_most = _arithmetic("Max"), _arithmetic("Min")
    min, max = _reduction("ReduceMin"), _reduction("ReduceMax")
    sum, mean = _reduction("ReduceSum"), _reduction("ReduceMean")

    def __mod__(self, divisor: "Value | int") -> "Value":
        return self - self // divisor * divisor

    def __invert__(self) -> "Value":
        return op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a graph's value is not known while it is built; use &, |, at_least or at_most")

    def __getitem__(self, index: Any) -> "Value":
        """`value[index]` takes along the first axis, and `value[..., index]` along the last."""
        return op("Gather", self, index[1], axis=-1) if isinstance(index, tuple) else op("Gather", self, index)

    def reshape(self, *shape: int) -> "Value":
        return op("Reshape", self, shape)

    def as_float(self) -> "Value":
        return op("Cast", self, to=TensorProto.FLOAT)

    def as_int(self) -> "Value":
        return op("Cast", self, to=TensorProto.INT64)

    def constant(self, values: ArrayLike) -> "Value":
        """Return a constant in the same graph."""
        return Value(self.builder, self.builder("Identity", values), np.asarray(values).dtype.kind == "f")


def op(operator: str, *inputs: Value | ArrayLike, **attributes: Any) -> Value:
    """Add any ONNX operator. An input that is no Value becomes a constant, float32 or int64."""
    builder = next(one.builder for one in inputs if isinstance(one, Value))
    name = builder(operator, *(one.name if isinstance(one, Value) else one for one in inputs), **attributes)
    if operator in ("Cast", "Shape", "ArgMax"):
        return Value(builder, name, attributes.get("to") == TensorProto.FLOAT)
    data = inputs[1] if operator in ("Where", "CastLike") else inputs[0]
    return Value(builder, name, data.is_float if isinstance(data, Value) else np.asarray(data).dtype.kind == "f")


def places(count: Value) -> Value:
    """Return 0, 1, 2 and so on, as float32 (count,)."""
    return op("Range", 0, count, 1).as_float()

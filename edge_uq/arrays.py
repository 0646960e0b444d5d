"""Names for the array types that pass between modules."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Square: TypeAlias = NDArray[np.uint8]
"""The working square: (size, size, 3), sRGB."""
Squares: TypeAlias = NDArray[np.uint8]
"""(N, size, size, 3)"""

Floats: TypeAlias = NDArray[np.floating[Any]]
Integers: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]
Tensors: TypeAlias = dict[str, NDArray[Any]]

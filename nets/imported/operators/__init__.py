"""The table of ONNX's operators, from opset 18 on.

A function takes the node's inputs, each a `Value` or an array, and gives its output or a list of them. Its
keyword-only parameters are the node's attributes, but `out` and `dtype` are the first output's shape and type, and
`outs` are all shapes.
"""

from collections.abc import Callable
from typing import Any

from stepcell.nets.imported.operators import elementwise, indexing, products, reducing, shaping, spatial

OPERATORS: dict[str, Callable[..., Any]] = {
    **elementwise.OPERATORS,
    **shaping.OPERATORS,
    **indexing.OPERATORS,
    **reducing.OPERATORS,
    **products.OPERATORS,
    **spatial.OPERATORS,
}
OF_SIZES = ("Shape", "Size")
ONLY_FOLDED = ("Constant", "ConstantOfShape", "EyeLike", "NonZero", "Range")
"""Those that only compute from constants and sizes."""

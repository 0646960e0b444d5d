"""`edge_uq.views.render`, as ONNX operators that ONNX Runtime and TensorRT both accept."""

import numpy as np
import onnx

from edge_uq.export.graph.editing import Builder


def view_graph(image: tuple[int, int], view: tuple[int, int]) -> onnx.GraphProto:
    """Return the graph from N uint8 images, `squares`, and V of `square_of`, `affine` and `colour`, to V `views`.

    `image` and `view` are each a height and a width.
    """
    height, width = view
    graph = onnx.parser.parse_graph(f"""
        viewer (uint8[N, {image[0]}, {image[1]}, 3] squares, int64[V] square_of,
                float[V, 2, 3] affine, float[V, 3, 4] colour) => (float[V, {height}, {width}, 3] views) {{}}
    """)
    op = Builder(graph, "viewer")
    planes = op("Transpose", op("Cast", "squares", to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
    copies = op("Gather", planes, "square_of")

    y, x = ((2 * np.arange(side) + 1) / side - 1 for side in (height, width))
    step_x, step_y, centre = (op("Reshape", op("Gather", "affine", n, axis=2), [-1, 1, 1, 2]) for n in range(3))
    across, down = op("Mul", step_x, x.reshape(1, 1, width, 1)), op("Mul", step_y, y.reshape(1, height, 1, 1))
    grid = op("Add", across, op("Add", down, centre))
    warped = op("GridSample", copies, grid, mode="bilinear", padding_mode="reflection", align_corners=0)

    matrix, offset = op.several("Split", 2, "colour", [3, 1], axis=2)
    mixed = op("MatMul", matrix, op("Reshape", warped, [-1, 3, height * width]))
    clipped = op("Clip", op("Add", mixed, offset), 0.0, 255.0)
    op("Reshape", op("Transpose", clipped, perm=[0, 2, 1]), [-1, height, width, 3], output="views")
    return graph

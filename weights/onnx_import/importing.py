"""An ONNX file as a graph and its weights, and as a cell."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import onnx
from mindspore import nn

from stepcell.nets.imported.cell import ImportedGraph
from stepcell.nets.imported.graph import Graph
from stepcell.nets.imported.values import Unsupported
from stepcell.runtime.errors import InputError
from stepcell.runtime.state import restore
from stepcell.weights import sources
from stepcell.weights.formats.reading import read_content
from stepcell.weights.onnx_import.naming import with_weights
from stepcell.weights.onnx_import.patterns import simplified
from stepcell.weights.onnx_import.reading import read_graph

_DAMAGE = (ValueError, TypeError, LookupError, RuntimeError, OverflowError, OSError)
_DAMAGE += (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.defs.SchemaError)  # type: ignore[assignment]


@attrs.frozen(eq=False)
class OnnxFile:
    path: Path
    whole: Graph
    """With all arrays as constants, and with the nodes that no output needs."""
    origins: dict[str, str]
    metadata: dict[str, str]
    fits: dict[Any, Any] = attrs.field(factory=dict)
    """By task and outputs."""

    @classmethod
    def of(cls, content: bytes, path: Path) -> "OnnxFile":
        with refusing(path):
            graph, metadata = read_graph(content, path.parent)
            return cls(path, *simplified(graph), metadata)

    def part(self, outputs: Sequence[str] | None = None) -> tuple[Graph, dict[str, Any]]:
        """The graph up to `outputs`, or the file's own, and its weights by path."""
        with refusing(self.path):
            graph, weights = with_weights(self.whole.cut(outputs or self.whole.outputs), self.origins)
            graph.require_supported()
            return graph, weights


@contextmanager
def refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Unsupported as error:
        raise InputError(f"{path}: {error}.") from None
    except _DAMAGE as error:
        cause = str(error).strip().partition("\n")[0][:120]
        raise InputError(f"{path}: is no valid ONNX model ({cause}). Export or copy it again.") from None


def import_onnx(path: str | Path, outputs: Sequence[str] | None = None) -> nn.Cell:
    """An ONNX model as a cell in eval mode, which compiles, trains and exports. docs/onnx.md has the operators.

    Args:
        path: The file, or whatever else `--weights` takes.
        outputs: Cut the graph at the tensors of these names. With several, the cell returns a tuple.
    """
    file = sources.find(str(path))
    graph, weights = OnnxFile.of(read_content(file), file).part(
        [outputs] if isinstance(outputs, str) else outputs
    )
    with refusing(file):
        cell = ImportedGraph(graph)
    cell.init_parameters_data()
    state = cell.planner.parameters
    restore(state, {path: array.reshape(state[path].shape) for path, array in weights.items()})
    return cell.set_train(False)

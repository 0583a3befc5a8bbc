"""Reading YAML that people typed."""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from stepcell.runtime.errors import InputError

_DEEPEST, _LARGEST = 30, 100_000


class _Unbounded(yaml.MarkedYAMLError):
    """YAML that would take unbounded time, memory or stack."""


class _Loader(yaml.SafeLoader):
    """A loader that refuses a repeated key, where PyYAML would keep the last. A date stays text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in own if not tag.endswith(":timestamp")]
        for first, own in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise _Unbounded(problem="this is nested too deeply", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias is a node that was measured before. One that has no size yet is still open, around the alias.
        if node is not None and node.end_mark is None:
            raise _Unbounded(problem="an alias stands inside itself", problem_mark=node.start_mark)
        if not hasattr(node, "extent"):
            _measure(node, _LARGEST + 10 * self.index)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:
            problem = f"this is no {node.tag.rpartition(':')[2]}, so put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from error

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' stands twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def _measure(node: Any, most: int) -> None:
    """Note a node's size and depth with its aliases written out, which a few lines can make astronomical."""
    if isinstance(node, yaml.ScalarNode):
        vars(node)["extent"] = len(node.value) + 1, 0
        return
    children = (
        [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
    )
    size, depth = (
        1 + sum(c.extent[0] for c in children),
        1 + max((c.extent[1] for c in children), default=0),
    )
    if size > most or depth > _DEEPEST:
        raise _Unbounded(problem="the aliases multiply beyond reason", problem_mark=node.start_mark)
    node.extent = size, depth


def require_tame(text: str) -> None:
    """Refuse text that another YAML reader would choke on. Other mistakes are left to that reader."""
    try:
        yaml.compose(text, _Loader)
    except _Unbounded as error:
        raise InputError(f"{error.problem}.") from error
    except yaml.YAMLError:
        pass


def read_yaml(path: Path, as_text: bool = False, first_document: bool = False) -> dict[Any, Any]:
    """Read a file of `key: value` lines. Tabs count as spaces, and tags that would run code are refused.

    With `as_text`, values such as `no`, `007` and `1.10` stay as they were typed.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").expandtabs(4)
        loader = _TextLoader if as_text else _Loader
        content = next(yaml.load_all(text, loader), None) if first_document else yaml.load(text, loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from error
    except (UnicodeError, yaml.reader.ReaderError) as error:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}. Fix the YAML there.") from error
    if content is not None and not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of `key: value`, with a space after the colon.")
    return content or {}

"""Reading YAML that people typed."""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from stepcell.runtime.errors import InputError


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, where PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' stands twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TextLoader(_Loader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


def read_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """A file of `key: value` lines. Tabs count as spaces, and tags that would run code are refused.

    With `as_text`, values such as `no`, `007` and `1.10` stay as they were typed.
    """
    try:
        text = path.read_text(encoding="utf-8-sig").expandtabs(4)
        content = yaml.load(text, _TextLoader if as_text else _Loader)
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

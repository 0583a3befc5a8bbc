"""Calls as one function without loops or conditions, which MindSpore compiles as it would a hand-written one."""

import functools
import itertools
import linecache
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

from stepcell.nets.imported.values import Call, Operand, Value, narrowed

_numbers = itertools.count(1)


@ms.jit_class
class Program:
    """`run(*inputs)` gives the outputs, or the only one. Its source holds nothing of a file's: only numbered names."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Operand]) -> None:
        calls, bound = _needed(outputs), list[Any]()
        last_use = {used: step for step in calls for used in _calls_in(step.arguments)}
        kept, names, spare = (
            set(_calls_in(outputs)),
            {x.call: f"v{n}" for n, x in enumerate(inputs)},
            list[str](),
        )

        def text(argument: Any) -> str:
            if isinstance(argument, Value) and argument.call in names:
                return names[argument.call] + ("" if argument.index is None else f"[{argument.index:d}]")
            if isinstance(argument, tuple) and not all(isinstance(part, int) for part in argument):
                return f"({', '.join(map(text, argument))},)"
            bound.append(_constant(argument))
            return f"k{len(bound) - 1}"

        lines = [f"def run({', '.join(names.values())}):"]
        for step in calls:
            expression = f"{text(step.function)}({', '.join(map(text, step.arguments))})"
            # A name is used again as soon as it can be. That frees its tensor in an uncompiled run.
            used = dict.fromkeys(_calls_in(step.arguments))
            spare += [
                names[old] for old in used if old in names and last_use[old] is step and old not in kept
            ]
            names[step] = spare.pop() if spare else f"v{len(names)}"
            lines.append(f"    {names[step]} = {expression}")
        lines.append(f"    return {', '.join(map(text, outputs))}")
        head = f"def bind({', '.join(f'k{n}' for n in range(len(bound)))}):"
        self.run = _compiled("\n    ".join([head, *lines, "return run\n"]))(*bound)


def _constant(argument: Any) -> Any:
    if isinstance(argument, Value):
        return argument.call.arguments[0]
    if isinstance(argument, np.ndarray | np.generic):
        return ms.Tensor(np.array(argument, narrowed(argument.dtype), order="C"))
    return argument


def _calls_in(arguments: Sequence[Any]) -> Iterator[Call]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield argument.call
        elif isinstance(argument, tuple):
            yield from _calls_in(argument)


def _needed(outputs: Sequence[Operand]) -> list[Call]:
    found, waiting = set(), list(_calls_in(outputs))
    while waiting:
        if (step := waiting.pop()) not in found and step.function is not None:
            found.add(step)
            waiting += _calls_in(step.arguments)
    return sorted(found, key=lambda step: step.order)


@functools.cache
def _compiled(source: str) -> Callable[..., Any]:
    # MindSpore reads a function's source, and logs an error unless its file exists. So each source is filed
    # under another spelling of this file's path.
    spelling = f"{next(_numbers):b}".replace("0", "/").replace("1", "./")
    name, scope = f"{Path(__file__).parent}/{spelling}{Path(__file__).name}", {"__name__": __name__}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), scope)
    return scope["bind"]  # type: ignore[return-value]

"""A module's public names as lines of text, and whether today's code can still be called as a line says."""

import ast
import importlib
import inspect
from functools import cached_property

Kind = inspect.Parameter


def describe(module, names=None):
    """`module:name(parameters)` for each public function, class and method; `module:name` for other members."""
    found = importlib.import_module(module)
    own = [name for name, value in vars(found).items() if getattr(value, "__module__", None) == module]
    for name in names or [
        name for name in own if not name.startswith("_") and callable(getattr(found, name))
    ]:
        value = getattr(found, name)
        yield f"{module}:{name}{_spelled(value)}"
        for member, attribute in vars(value).items() if inspect.isclass(value) else ():
            if member == "__call__" or not member.startswith("_"):
                if isinstance(attribute, property | cached_property):
                    yield f"{module}:{name}.{member}"
                elif inspect.isroutine(attribute):
                    yield f"{module}:{name}.{member}{_spelled(getattr(value, member))}"


def broken(line):
    """Why a call that `line` allows would now fail or mean something else. None if there is no such call."""
    path, bracket, rest = line.partition("(")
    module, names = path.split(":")
    value = importlib.import_module(module)
    for name in names.split("."):
        if not hasattr(value, name):
            return f"{name} is gone"
        value = getattr(value, name)
    if not bracket:
        return None
    scope = {}
    exec(f"def released({rest}: ...", scope)
    then, now = inspect.signature(scope["released"]).parameters, _signature(value).parameters
    for place, old in enumerate(then.values()):
        if old.kind in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD):
            if not any(new.kind == old.kind for new in now.values()):
                return f"{old} is gone"
        elif (new := now.get(old.name)) is None:
            return f"{old.name} is gone"
        elif old.kind != Kind.KEYWORD_ONLY and (
            new.kind == Kind.KEYWORD_ONLY or list(now)[place] != old.name
        ):
            return f"{old.name} has moved"
        elif old.default is not Kind.empty and (
            new.default is Kind.empty or old.default not in (..., _literal(new.default))
        ):
            return f"the default of {old.name} has changed"
    named = [new for new in now.values() if new.kind not in (Kind.VAR_POSITIONAL, Kind.VAR_KEYWORD)]
    required = [new.name for new in named if new.default is Kind.empty and new.name not in then]
    return f"{required[0]} is new and required" if required else None


def _signature(value):
    made_here = inspect.isclass(value) and value.__init__ is not object.__init__
    signature = inspect.signature(value.__init__ if made_here else value)
    return signature.replace(parameters=list(signature.parameters.values())[made_here:])


def _spelled(value):
    try:
        parameters = _signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [Kind(p.name, p.kind, default=_literal(p.default)) for p in parameters]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def _literal(value):
    try:
        return value if value is Kind.empty or ast.literal_eval(repr(value)) == value else ...
    except (ValueError, SyntaxError):
        return ...

"""Which published architecture a file of tensors holds, from their names and shapes."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import attrs

from stepcell.nets.architectures import ARCHITECTURES, IMPORTED, Published, Settings, Shapes, architecture
from stepcell.weights.leaves import Value, with_pytorch_leaves
from stepcell.weights.matching import is_training_state


@attrs.frozen
class Recognised:
    name: str
    """The architecture's key in `ARCHITECTURES`."""
    published: Published
    needs: Settings
    """The dotted settings that the weights fix."""
    prefix: str
    """What a wrapper put before every name."""

    @property
    def task(self) -> str:
        return ARCHITECTURES[self.name].task


def recognise(
    shapes: Shapes, among: Collection[str] = ARCHITECTURES, by_mindspore: bool = False
) -> Recognised | None:
    """Whole networks go before backbones, which they hold too."""
    for name, published in _all_published(among, by_mindspore):
        if found := recognise_as(published, shapes):
            group = "backbone" if ARCHITECTURES[name].task == "backbone" else "net"
            needs = {f"{group}.name": name, **found.needs}
            return attrs.evolve(found, name=needs[f"{group}.name"], needs=needs)
    return None


def recognise_as(published: Published, shapes: Shapes) -> Recognised | None:
    """For a part that has no row in the table, such as a discriminator."""
    for prefix in _prefixes(with_pytorch_leaves(shapes), published):
        own = own_tensors(shapes, prefix)
        with suppress(LookupError, ValueError):  # It has the landmarks, but not the layers between them.
            return Recognised("", published, published.detect(own), prefix)
    return None


def own_tensors(tensors: Mapping[str, Value], prefix: str) -> dict[str, Value]:
    """A network's arrays or shapes, as a `Published` names them: without a wrapper's prefix or an optimizer's slots."""
    within = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    return with_pytorch_leaves({name: value for name, value in within.items() if not is_training_state(name)})


def nearest(shapes: Shapes) -> str:
    """A sentence on the network whose landmarks an unknown file has, but for one that it spells a little otherwise.

    Empty if there is none: unrelated networks share a name or two, such as `conv_first`.
    """
    networks = [name for name, row in ARCHITECTURES.items() if row.task != "backbone"]
    near = []
    for _, published in _all_published(networks):
        lacking = [name for name in published.landmarks if name not in shapes]
        if published.common_names or len(lacking) > 1:
            continue
        others = [name for name in shapes if name not in published.landmarks]
        if not lacking:
            sizes = ", ".join(f"{name} is {shapes[name]}" for name in published.landmarks)
            near.append((0, published.title, f"has other layers or sizes: {sizes}"))
        elif alike := difflib.get_close_matches(lacking[0], others, 1, 0.8):
            near.append((1, published.title, f"lacks {lacking[0]} (it has {alike[0]})"))
    if not near:
        return ""
    _, title, differs = min(near)
    return f"The nearest known architecture is {title}, but the file {differs}."


def _all_published(among: Collection[str], ports: bool = False) -> Iterator[tuple[str, Published]]:
    """Rows that share a file come once: its `detect` tells which of them it is."""
    for name in {ARCHITECTURES[name].home: name for name in among if name not in IMPORTED.values()}.values():
        for published in (*(architecture(name).ports if ports else ()), *architecture(name).published):
            yield name, published


def _prefixes(shapes: Shapes, published: Published) -> list[str]:
    """The shortest comes first: an optimizer's moments and an average add their own prefix to the network's."""
    first = published.landmarks[0]
    found = [name.removesuffix(first) for name in shapes if f".{name}".endswith(f".{first}")]
    return sorted((p for p in found if all(p + name in shapes for name in published.landmarks)), key=len)

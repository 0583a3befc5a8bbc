"""Which value is white in the 16-bit pictures of denoising and editing, where `--bit_depth` does not say.

A model's fact `least_bits` is the fewest bits that it takes a picture to have. A model that learnt from a camera's
own values must get a dark picture as dark as it is, while any other does best with the picture spread out.
"""

from collections.abc import Sequence
from pathlib import Path

import attrs

from stepcell.datasets.imaging.depth import DEPTHS, bits_in_files, bits_in_pictures
from stepcell.datasets.imaging.images import Picture, pages, read_picture
from stepcell.runtime.errors import InputError
from stepcell.trainers.prediction.items import Given, Item
from stepcell.weights.model_file import ModelFile

ANY_DEPTH, ALL_BITS = DEPTHS[0], DEPTHS[-1]


@attrs.frozen
class BitDepth:
    """Settles the depth of a predictor's 16-bit pictures."""

    least_bits: int | None = ANY_DEPTH
    """The fewest bits that a picture is taken to have. None refuses one that may have fewer than 16."""

    def settled(self, items: Sequence[Item[Given]]) -> list[Item[Given]]:
        """The items, where the 16-bit pictures of unknown depth get the least depth that holds them all."""
        unknown = [item for item in items if item.picture.bit_depth is None]
        if not (found := bits_in_pictures(item.picture for item in unknown)):
            return list(items)
        bits = self.to_read(found, unknown[0].picture, unknown[0].name)
        return [attrs.evolve(item, picture=attrs.evolve(item.picture, bit_depth=bits)) for item in items]

    def of_files(self, files: Sequence[Path]) -> int | None:
        """The one depth of all their pages. None if none has 16 bits."""
        frames = [page for file in files for page in pages(file)]
        found = bits_in_files(frames)
        return found and self.to_read(found, read_picture(frames[0]), str(files[0]))

    def to_read(self, found: int, first: Picture, name: str) -> int:
        """The depth at which to read pictures whose values take `found` bits."""
        return depth_to_read(found, self.least_bits, name) or found


def least_bits_after_training(bits: int | None, on_pairs: bool) -> int:
    """From the `bits` that the training set was read with. Inputs that were made from it fit any brightness."""
    return bits if bits and (on_pairs or bits < ALL_BITS) else ANY_DEPTH


def least_bits_of(model: ModelFile | None, on_pairs: bool) -> int | None:
    """None for a model that may have been trained `on_pairs` of 16 bits, and does not say."""
    if model is None:
        return ANY_DEPTH
    if (bits := model.facts.get("least_bits", 0)) in range(ANY_DEPTH, ALL_BITS + 1):
        return int(bits)
    return None if on_pairs and model.step else ANY_DEPTH


def depth_to_read(found: int | None, least_bits: int | None, name: object) -> int | None:
    """The depth for pictures whose values take `found` bits."""
    if found is None or found == ALL_BITS:
        return found
    if least_bits is None:
        raise InputError(
            f"{name}: uses only {found} of its 16 bits, and the model does not say what it was trained on. "
            f"Pass --bit_depth 16 if that was such files too, and otherwise --bit_depth {found}."
        )
    return max(found, least_bits)

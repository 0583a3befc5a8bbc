"""Which value is white in the 16-bit pictures of denoising and editing, where `--bit_depth` does not say.

A model's fact `least_bits` is the fewest bits that it takes a picture to have. A model that learnt from a camera's
own values must get a dark picture as dark as it is, while any other does best with the picture spread out.
"""

from stepcell.datasets.imaging.depth import DEPTHS
from stepcell.runtime.errors import InputError
from stepcell.weights.model_file import ModelFile

ANY_DEPTH, ALL_BITS = DEPTHS[0], DEPTHS[-1]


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

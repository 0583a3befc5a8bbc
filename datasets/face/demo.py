"""Synthetic faces for the demo. An identity has shapes and colours; a picture has pose, light and mood."""

import attrs
import cv2
import numpy as np
from numpy.typing import NDArray

from stepcell.datasets.face.index import Faces, Images, Trial, make_pairs

SIZE = 64
PICTURES_EACH = 12
TRAIN_IDENTITIES, VAL_IDENTITIES = range(300), range(300, 500)

_SUBPIXEL_BITS = 4
_Colour = NDArray[np.float64]


@attrs.frozen(eq=False)
class _Appearance:
    """A person. Lengths are shares of the picture's side."""

    skin: _Colour
    hair: _Colour
    iris: _Colour
    lips: _Colour
    head: tuple[float, float]
    hairline: float
    hair_length: float
    eye_gap: float
    eye_size: float
    brow: tuple[float, float]  # thickness and slant
    nose: tuple[float, float]
    mouth: float
    beard: bool
    glasses: bool

    @classmethod
    def of(cls, identity: int) -> "_Appearance":
        between = np.random.default_rng([0, identity]).uniform
        skin = between(0.45, 1) * np.array([245, 200, 170]) * between(0.9, 1.05, 3)
        return cls(
            skin=skin,
            hair=between(0.1, 1) * np.array([220, between(90, 200), between(40, 190)]),
            iris=between(20, 170, 3),
            lips=skin * np.array([between(0.7, 1), between(0.3, 0.7), between(0.3, 0.8)]),
            head=(between(0.25, 0.36), between(0.34, 0.43)),
            hairline=between(0.04, 0.15),
            hair_length=between(0.22, 0.48),
            eye_gap=between(0.1, 0.17),
            eye_size=between(0.04, 0.075),
            brow=(between(0.008, 0.03), between(-20, 20)),
            nose=(between(0.02, 0.065), between(0.04, 0.1)),
            mouth=between(0.06, 0.16),
            beard=between() < 0.3,
            glasses=between() < 0.3,
        )


def _oval(
    canvas: NDArray[np.uint8],
    colour: _Colour,
    centre: tuple[float, float],
    radii: tuple[float, float],
    angle: float = 0,
    line: int = cv2.FILLED,
) -> None:
    """An ellipse, placed from the middle of the picture."""
    x, y, a, b = (round(v * SIZE * 2**_SUBPIXEL_BITS) for v in (centre[0] + 0.5, centre[1] + 0.5, *radii))
    cv2.ellipse(canvas, (x, y), (a, b), angle, 0, 360, colour.tolist(), line, cv2.LINE_AA, _SUBPIXEL_BITS)


def _portrait(look: _Appearance, rng: np.random.Generator) -> NDArray[np.uint8]:
    canvas = np.full((SIZE, SIZE, 3), rng.integers(256, size=3), np.uint8)
    (width, height), turn = look.head, rng.uniform(-0.04, 0.04)
    _oval(canvas, look.hair, (0, look.hair_length - height - 0.05), (width + 0.05, look.hair_length))
    _oval(canvas, look.skin, (0, 0), look.head)
    _oval(canvas, look.hair, (0, look.hairline - height - 0.02), (0.8 * width, look.hairline))
    if look.beard:
        _oval(canvas, look.hair, (turn, height - 0.13), (0.7 * width, 0.14))
    opening, raised = rng.uniform(0.45, 0.8), rng.uniform(0, 0.025)
    for side in (-1, 1):
        eye = (turn + side * look.eye_gap, -0.05)
        _oval(canvas, np.full(3, 240.0), eye, (look.eye_size, opening * look.eye_size))
        _oval(canvas, look.iris, eye, (0.5 * look.eye_size, 0.5 * look.eye_size))
        _oval(canvas, 0.6 * look.hair, (eye[0], -0.135 - raised), (0.07, look.brow[0]), side * look.brow[1])
        if look.glasses:
            _oval(canvas, np.full(3, 25.0), eye, (0.095, 0.075), line=1)
    _oval(canvas, 0.75 * look.skin, (1.3 * turn, 0.07), look.nose)
    _oval(canvas, look.lips, (turn, 0.6 * height), (look.mouth, rng.uniform(0.015, 0.045)))
    return canvas


def _photograph(canvas: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """The portrait as an unsteady camera sees it, in uneven and tinted light."""
    pose = cv2.getRotationMatrix2D((SIZE / 2, SIZE / 2), rng.uniform(-15, 15), rng.uniform(0.95, 1.2))
    pose[:, 2] += rng.uniform(-0.06, 0.06, 2) * SIZE
    image = cv2.warpAffine(canvas, pose, (SIZE, SIZE), borderMode=cv2.BORDER_REPLICATE)
    ramp = np.linspace(-0.25, 0.25, SIZE)
    light = rng.uniform(0.7, 1.2) + rng.uniform(-1, 1) * ramp + rng.uniform(-1, 1) * ramp[:, None]
    lit = image * light[..., None] * rng.uniform(0.92, 1.08, 3) + rng.integers(-8, 9, (SIZE, SIZE, 1))
    return np.clip(lit, 0, 255).astype(np.uint8)


class DrawnFaces(Images):
    """Synthetic faces. Picture `row` shows identity `row // PICTURES_EACH`, and is the same at every reading."""

    def read(self, row: int) -> NDArray[np.uint8]:
        rng = np.random.default_rng([1, row])
        return _photograph(_portrait(_Appearance.of(row // PICTURES_EACH), rng), rng)

    def source(self, row: int) -> str:
        return f"synthetic face {row % PICTURES_EACH} of identity {row // PICTURES_EACH}"

    def readable(self, rows: NDArray[np.int64], skip_bad: bool) -> NDArray[np.bool_]:
        return np.ones(len(rows), bool)


def demo_faces(identities: range = TRAIN_IDENTITIES) -> Faces:
    rows = np.arange(identities.start * PICTURES_EACH, identities.stop * PICTURES_EACH)
    return Faces(DrawnFaces(), rows, rows // PICTURES_EACH - identities.start, np.array(identities))


def demo_trial() -> Trial:
    """1,000 pairs of identities that the demo does not train on."""
    faces = demo_faces(VAL_IDENTITIES)
    origin = f"synthetic drawn faces of {len(VAL_IDENTITIES)} unseen identities"
    return make_pairs(faces.keep(faces.rows % PICTURES_EACH < 4), 0, origin, most=500)

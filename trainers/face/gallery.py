"""Known people: the embeddings of their photographs, and the file that keeps those."""

from functools import cached_property
from pathlib import Path

import attrs
import numpy as np

from stepcell.metrics.verification import Floats
from stepcell.runtime.errors import InputError
from stepcell.trainers.face.result import UNKNOWN, Match
from stepcell.weights.formats.npz import read_npz

SUFFIX = ".npz"


@attrs.frozen(eq=False, slots=False)
class Gallery:
    embeddings: Floats
    """(N, E), each of length 1."""
    names: list[str]
    """The person of each."""
    files: list[str]
    """The path of each inside the gallery's folder."""
    signature: Floats
    """(E,): the model's embedding of a fixed pattern. It tells models apart, whatever file they came from."""

    @cached_property
    def people(self) -> list[str]:
        return sorted(set(self.names))

    def match(self, embedding: Floats, threshold: float) -> Match:
        cosines = self.embeddings @ embedding
        row = int(cosines.argmax())
        identity = self.names[row] if cosines[row] > threshold else UNKNOWN
        return Match(identity, round(float(cosines[row]), 4), self.files[row])

    def save(self, path: str | Path) -> None:
        """Write a `.npz` file, which `gallery` takes in place of the folder."""
        if Path(path).suffix.lower() != SUFFIX:
            raise InputError(f"{path}: a gallery's file must end in {SUFFIX}.")
        with Path(path).expanduser().open("wb") as stream:
            np.savez(stream, **attrs.asdict(self))

    @classmethod
    def read(cls, path: Path, signature: Floats) -> "Gallery":
        """The gallery in a file, if the model of that `signature` made it."""
        try:
            saved = read_npz(path.read_bytes())
            embeddings, names, files, made_by = (saved[field.name] for field in attrs.fields(cls))
            rows = (len(embeddings),)
            if (
                [array.dtype.kind for array in (embeddings, names, files, made_by)] != list("fUUf")
                or not rows == names.shape == files.shape != (0,)
                or embeddings.shape[1:] != made_by.shape
            ):
                raise ValueError
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
        except Exception:  # Each of zipfile, zlib and NumPy's parser has its own kinds.
            raise InputError(
                f"{path}: is damaged, or no gallery that `predict` wrote. Give the folder of photographs."
            ) from None
        if made_by.shape != signature.shape or not np.abs(made_by - signature).max() <= 1e-3:
            raise InputError(
                f"{path}: was made with other weights or settings, whose embeddings do not compare. "
                "Give the folder of photographs."
            )
        return cls(embeddings, names.tolist(), files.tolist(), made_by)

"""Saving a run before an exception in the user's code ends it."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs
import mindspore as ms

from stepcell.runtime.process.ranks import Ranks
from stepcell.runtime.state import restore, snapshot
from stepcell.trainers.engine.assembly import Assembly
from stepcell.trainers.engine.resuming import Progress


@attrs.define
class Rescue:
    """The checkpoint holds the run as it was before the block that failed, so resuming does that block again."""

    _assembly: Assembly
    _progress: Progress
    _ranks: Ranks
    _compiled: bool
    _save: Callable[[], None]
    _shapes: set[tuple[tuple[int, ...], ...]] = attrs.field(factory=set, init=False)
    _before: bytes = attrs.field(default=b"", init=False)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """Ranks can only save if all of them know of the failure: see `Ranks.together`."""
        self._before = pickle.dumps(attrs.asdict(self._progress, recurse=False))  # a quick deep copy
        try:
            yield
        except Exception as error:
            if self._ranks.all_know(error):
                self._save_as_before()
            raise

    @contextmanager
    def in_step(self, batches: Sequence[Sequence[ms.Tensor]]) -> Iterator[None]:
        """A loss's Python code runs only uncompiled, or for a new shape. Only then is a copy worth its time."""
        shapes = {tuple(tensor.shape for tensor in batch) for batch in batches}
        runs_python = not self._compiled or not shapes <= self._shapes
        self._shapes |= shapes
        if not runs_python or self._ranks.size > 1:
            yield
            return
        model = self._assembly.model
        trained = {id(weight) for step in self._assembly.steps.values() for weight in step.weights}
        statistics = snapshot({name: tensor for name, tensor in model.items() if id(tensor) not in trained})
        try:
            yield
        except Exception:
            counts = [step.steps.asnumpy() for step in self._assembly.steps.values()]
            if all(count == self._progress.step for count in counts):  # No objective has updated yet.
                restore(model, statistics)
                self._save_as_before()
            raise

    def _save_as_before(self) -> None:
        """A failed step goes back to the block before it, in which callbacks were told of that step."""
        for name, value in pickle.loads(self._before).items():
            setattr(self._progress, name, value)
        self._save()

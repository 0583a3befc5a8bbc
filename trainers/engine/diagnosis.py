"""Naming the hook at fault when a step fails. The compiler's own message names only its internals."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import mindspore as ms

from stepcell.kernels.operators import NO_SECOND_DERIVATIVES
from stepcell.runtime.errors import InputError, RunError, StepcellError
from stepcell.runtime.internals import abandon_gradient
from stepcell.runtime.process.device import uncompiled
from stepcell.trainers.step import TrainStep

_NO_MEMORY = re.compile(
    r"out of memory|memory (is ?n.t|not) enough|bad_alloc|alloc\w* (\w+ )?memory failed", re.I
)


@contextmanager
def explained(steps: Sequence[TrainStep], batch: Sequence[ms.Tensor]) -> Iterator[None]:
    """After a failure, run the losses uncompiled: there a mistake in them shows as what it is."""
    try:
        yield
    except StepcellError:
        raise
    except Exception as error:
        abandon_gradient()
        if NO_SECOND_DERIVATIVES in str(error):
            raise InputError(f"{NO_SECOND_DERIVATIVES} Pass --fast_kernels false.") from error
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise RunError(
                f"A batch of {len(batch[0]):,} samples does not fit into memory. "
                "Lower --batch_size, and raise --accumulate to keep the samples in a step."
            ) from error
        if steps[0].world == 1 or not any(step.steps.asnumpy() for step in steps):  # Else a peer may be gone.
            with uncompiled():
                for step in steps:
                    check_terms(step.network, batch, error)
        raise


def check_terms(loss: ms.nn.Cell, batch: Sequence[ms.Tensor], cause: Exception | None = None) -> None:
    try:
        inspect.signature(loss.construct).bind(*batch)
    except TypeError as error:
        raise InputError(
            f"build_loss: construct{inspect.signature(loss.construct)} cannot take the {len(batch)} arrays "
            "of a sample from build_dataset. Give it one argument for each."
        ) from error
    try:
        terms = loss(*batch)
    except Exception as error:
        raise error from None  # This one has a traceback into the user's code.
    if isinstance(terms, dict) and not terms:
        raise InputError("build_loss: the loss returned no term. Return {name: scalar}.") from cause
    for name, term in terms.items() if isinstance(terms, dict) else [("loss", terms)]:
        if not isinstance(term, ms.Tensor) or term.size != 1:
            kind = (
                f"has the shape {term.shape}"
                if isinstance(term, ms.Tensor)
                else f"is a {type(term).__name__}"
            )
            raise InputError(
                f"build_loss: the term '{name}' {kind}. Return {{name: scalar tensor}}, each a mean over the batch."
            ) from cause

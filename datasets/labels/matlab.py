"""MATLAB's .mat files, in which the classic pose sets were published."""

import warnings
from pathlib import Path
from typing import Any

from stepcell.datasets.accounting import used
from stepcell.runtime.errors import InputError

MAX_MAT_BYTES = 256 << 20  # twenty times MPII's


def read_variable(file: Path, name: str) -> Any:
    """One variable, with structs as dicts and without axes of length 1."""
    from scipy.io import loadmat  # It takes a quarter of a second, which other formats need not wait for.

    used([file])
    if file.stat().st_size > MAX_MAT_BYTES:
        raise InputError(f"{file}: exceeds the limit of {MAX_MAT_BYTES >> 20} MB.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            variables = loadmat(file, variable_names=[name], simplify_cells=True)
    except Exception as error:  # SciPy raises a dozen kinds for a damaged file.
        raise InputError(
            f"{file}: cannot be read as a MATLAB file up to version 7 ({error}). Download it again."
        ) from None
    if name not in variables:
        raise InputError(f"{file}: has no variable `{name}`. Use the file as it was published.")
    return variables[name]

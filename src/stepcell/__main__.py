"""`python -m stepcell`."""

from stepcell.cli import run

run()

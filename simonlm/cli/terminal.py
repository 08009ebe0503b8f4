"""Showing other people's text at a terminal, and asking the person who sits at it."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

import typer

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` without the characters that would drive the terminal."""
    return CONTROL.sub("", text)


def confirm(question: Callable[[], str]) -> bool | None:
    """A person's yes or no, or None if there is no terminal to ask at.

    The answer is read from the terminal itself, since standard input may be a pipe.
    """
    if (terminal := _open_terminal()) is None:
        return None
    with os.fdopen(terminal, "r+b", buffering=0) as stream:
        with suppress(OSError):
            if os.tcgetpgrp(terminal) != os.getpgrp():
                return None  # A background job that reads from its terminal is stopped.
        prompt = f"{question()} [y/N] "
        while True:
            stream.write(prompt.encode(errors="replace"))
            if not (line := stream.readline()):
                raise typer.Abort
            if (answer := line.strip().lower()) in (b"y", b"yes", b"", b"n", b"no"):
                return answer.startswith(b"y")
            prompt = "Answer y or n: "


def _open_terminal() -> int | None:
    # A program that captures all three streams would never show the question to anyone.
    for descriptor in filter(os.isatty, (2, 0, 1)):
        with suppress(OSError):
            return os.open(os.ttyname(descriptor), os.O_RDWR | os.O_NOCTTY)
        with suppress(OSError):
            return os.open("/dev/tty", os.O_RDWR)  # After `su`, the device is another user's.
    return None

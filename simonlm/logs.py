"""One log format for the server and its children."""

import logging


def configure(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("simonlm").setLevel(level.upper())

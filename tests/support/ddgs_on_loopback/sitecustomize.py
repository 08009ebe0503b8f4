"""On a command's PYTHONPATH, this leaves the real ddgs one engine, at SEARCH_STAND_IN."""

import os
import sys

if {"serve", "chat"} & set(sys.orig_argv):
    from ddgs.engines import ENGINES
    from ddgs.engines.duckduckgo import Duckduckgo

    ENGINES["text"] = {"duckduckgo": Duckduckgo}
    Duckduckgo.search_url = os.environ["SEARCH_STAND_IN"]

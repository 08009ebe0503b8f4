"""Put this folder on a command's PYTHONPATH to make ddgs use only the URL in SEARCH_STAND_IN."""

import os
import sys

if {"serve", "chat"} & set(sys.orig_argv):
    from ddgs.engines import ENGINES
    from ddgs.engines.duckduckgo import Duckduckgo

    ENGINES["text"] = {"duckduckgo": Duckduckgo}
    Duckduckgo.search_url = os.environ["SEARCH_STAND_IN"]

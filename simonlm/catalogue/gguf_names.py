"""Choosing the model among a repository's or a folder's GGUFs, by their names."""

import re
from collections.abc import Iterable

from simonlm.engine.llama.header import SPLIT

PREFERRED_QUANTS = ("Q4_K_M", "Q8_0")
PREFERRED_BITS = (4, 5, 6, 8, 3, None, 16, 2, 1, 32)
"""The order among all other quantisations. None is for a name that shows no quantisation."""

QUANT = re.compile(
    r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d\w*|(?:MX|NV)FP\d\w*|B?FP?(?:8\w*|16|32))(?![a-z0-9])"
)
# These are the kinds of draft model that llama.cpp's common/download.cpp knows.
DRAFTS = "mtp|eagle3|dflash|dspark"
NEVER_A_MODEL = re.compile(rf"(?i)mmproj|^(?:{DRAFTS})[-_.]")
# A whole model that includes its MTP head is named so too, and is taken if there is no other.
PERHAPS_A_DRAFT = re.compile(rf"(?i)(?<![a-z0-9])(?:{DRAFTS}|draft)(?![a-z0-9])")


def choose_gguf(files: Iterable[str], quant: str | None) -> str | None:
    """The model file of that quantisation, or with none named, the most generally useful one."""
    models = [name for name in files if _may_be_a_model(name)]
    models = [name for name in models if not PERHAPS_A_DRAFT.search(name)] or models
    # A shorter name wins, so Q4_K_M is preferred to a variant such as UD-Q4_K_M.
    models.sort(key=lambda name: (len(SPLIT.sub("", name)), name))
    for wanted in [quant] if quant else PREFERRED_QUANTS:
        pattern = rf"(?i)(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9_])"
        if found := next((name for name in models if re.search(pattern, name)), None):
            return found
    return None if quant else min(models, key=_rank, default=None)


def quant_of(name: str) -> str | None:
    """The quantisation that a file's name, or else its folder's name, shows."""
    found: list[str] = QUANT.findall(SPLIT.sub("", name))
    return found[-1] if found else None


def _may_be_a_model(name: str) -> bool:
    base = name.rpartition("/")[2]
    if not base.endswith(".gguf") or NEVER_A_MODEL.search(base) or "mmproj" in name:
        return False
    # An importance matrix has no quantisation, unlike a model that was made with one.
    return "imatrix" not in base.lower() or quant_of(base) is not None


def _rank(name: str) -> int:
    digits = re.search(r"\d+", quant_of(name) or "")
    bits = int(digits[0]) if digits else None
    return PREFERRED_BITS.index(bits if bits in PREFERRED_BITS else None)

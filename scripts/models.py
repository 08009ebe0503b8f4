"""The real models that tests and benchmarks run, fetched and converted as a user's would be."""

from pathlib import Path

from scripts import upstream
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.fetch import download_safetensors, fetch, on_disk
from simonlm.catalogue.hub import Repository
from simonlm.catalogue.hub_blobs import OURS
from simonlm.engine.llama.quantize import quantize
from simonlm.settings import Settings

SMOLLM2 = ModelEntry(repo="HuggingFaceTB/SmolLM2-135M-Instruct", quant="Q8_0")
SMOLLM2_MEDIUM = ModelEntry(repo="HuggingFaceTB/SmolLM2-360M-Instruct", quant="Q8_0")
SMOLLM2_LARGE = ModelEntry(repo="HuggingFaceTB/SmolLM2-1.7B-Instruct", quant="Q4_K_M")
SMOLLM3 = ModelEntry(repo="HuggingFaceTB/SmolLM3-3B", quant="Q4_K_M")
GRANITE = ModelEntry(repo="ibm-granite/granite-4.0-350m", quant="Q8_0")
GRANITE_MOE = ModelEntry(repo="ibm-granite/granite-3.1-1b-a400m-instruct", quant="Q4_K_M")
SMOLVLM = ModelEntry(repo="HuggingFaceTB/SmolVLM-256M-Instruct", quant="Q8_0")
SMOLVLM_F16 = SMOLVLM.model_copy(update={"quant": "F16"})
"""Q8_0's rounding can decide a near tie, so engines are compared on this."""
MINILM = ModelEntry(repo="sentence-transformers/all-MiniLM-L6-v2", quant="F16")
MULTILINGUAL_MINILM = ModelEntry(
    repo="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", quant="Q8_0"
)
E5 = ModelEntry(repo="intfloat/e5-small-v2", quant="F16")
MS_MARCO = ModelEntry(repo="cross-encoder/ms-marco-MiniLM-L6-v2", quant="F16")
WHISPER_TINY = ModelEntry(repo="openai/whisper-tiny", quant="Q8_0")
WHISPER_SMALL = ModelEntry(repo="openai/whisper-small", quant="Q8_0")
PARAKEET = ModelEntry(repo="nvidia/parakeet-tdt-0.6b-v3", quant="Q8_0")
PIPER = ModelEntry(
    repo="rhasspy/piper-voices", file="en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
)


def gguf(entry: ModelEntry) -> Path:
    settings = Settings()
    if not entry.file and not on_disk(entry, settings):
        safetensors(entry)  # Tests compare with the originals, which a conversion would delete.
    return fetch(entry, settings)


def granite_mxfp4() -> Path:
    """A conversion doesn't offer MXFP4, which is meant for models that were trained in it."""
    path = upstream.CACHE / "granite-3.1-1b-a400m-MXFP4.gguf"
    if not path.exists():
        unquantised = gguf(GRANITE_MOE.model_copy(update={"quant": "F16"}))
        path.parent.mkdir(parents=True, exist_ok=True)
        quantize(unquantised, partial := path.with_suffix(".partial"), "MXFP4_MOE")
        partial.rename(path)
    return path


def safetensors(entry: ModelEntry) -> Path:
    repository = Repository(str(entry.repo), None)
    return download_safetensors(repository, repository.files(), receipt=OURS)

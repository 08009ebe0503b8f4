"""Encoders' token ids, against their makers' `tokenizer.json` in the `tokenizers` library."""

import json
import random
import shutil
import unicodedata

import gguf
import pytest
from tokenizers import Tokenizer

from scripts import models
from simonlm.catalogue.convert.convert import convert
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.encoder_vocabulary import WordPieceVocabulary
from simonlm.engine.llama.library import binding
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.reranker import Reranker
from simonlm.engine.options import EngineOptions
from simonlm.errors import ModelError
from tests.support.bert import rewritten

SCRIPTS = [
    "The Crème brûlée costs €4.50, doesn't it? Straße, İstanbul, Łódź",
    "Người Việt Nam uống cà phê sữa đá",
    "Ёжик съел всё, й Україна",
    "Η ΟΔΟΣ προς την Αθήνα",
    "사과 사고 한국어를 배웁니다 ㅋㅋㅠㅠ",
    "がっこうでパンを食べる。デザート",
    "今天的天气很好，𠮷野家",
    "المَكتبة مغلقة يوم الجمعة، أإآ",
    "שָׁלוֹם עולם",
    "किताब मेज़ पर है, कुतुब",
    "আমি বাংলায় গান গাই কোথায়",
    "தமிழ் மொழி கொடு கோடு",
    "ภาษาไทยน้ำใจ",
    "ქართული ენა",
    "Հայերեն լեզու և",
    "አማርኛ ቋንቋ",
    "မြန်မာဘာသာ",
    "ខ្ញុំស្រលាញ់",
    "ಕನ್ನಡ ಭಾಷೆ മലയാളം",
]
ODD = [
    "Z\u0351\u036b\u0343algo e\u0301\u0301 \u0301 Ａ\u0301",
    "👩‍👩‍👧 👍🏽 ❤️ 🇫🇷 a😀b",
    "a\x00b\x01c\x0bd\x1ce\x7ff\x85g\u200bh\u00adi\ufeffj\ufffdk\u2028l\u00a0m\u3000n",
    "ＦＵＬＬ　ｗｉｄｔｈ１２３ ｶﾞｷﾞ ﬁ ½ ㈱ ™",
    f"{'a' * 100} {'b' * 101} {'word' * 3000} end",
    "[CLS] a[SEP]b [MASK] [UNK] [sep] [unused1] <s> a</s>b <mask> <unk> <0x41>",
    "##ing ## # ▁ ▁the a▁b",
    "  lead \t\r\n trail  ",
    " ",
    "",
]


def texts():
    rng = random.Random(0)
    characters = "".join(SCRIPTS + ODD[:4])
    mixed = ["".join(rng.choices(characters, k=30)) for _ in range(300)]
    decomposed = [unicodedata.normalize("NFD", text) for text in SCRIPTS]
    return [*SCRIPTS, *decomposed, *ODD, *mixed, " ".join(SCRIPTS * 30)]


def assert_matches(vocabulary, folder):
    reference = Tokenizer.from_file(folder / "tokenizer.json").compile()
    for text in texts():
        for parses in (True, False):
            ids = vocabulary.encode(text, parse_special=parses)
            if not parses and "<s>" in text:  # The library's Unigram finds it all the same.
                assert not set(ids) & {*vocabulary.leading_tokens, *vocabulary.trailing_tokens}
                continue
            theirs = reference.encode(
                text, encode_special_tokens=not parses, padding=None, truncation=None
            )
            whole = [*vocabulary.leading_tokens, *ids, *vocabulary.trailing_tokens]
            assert whole == theirs.ids, text[:80]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "entry"),
    [
        (Embedder, models.MINILM),
        (Embedder, models.MULTILINGUAL_MINILM),
        (Embedder, models.E5),
        (Reranker, models.MS_MARCO),
    ],
    ids=["minilm", "multilingual", "e5", "ms-marco"],
)
def test_ids_are_those_of_tokenizer_json_in_every_script(kind, entry):
    model = kind(plan_load(models.gguf(entry), EngineOptions()))
    assert_matches(model.vocabulary, models.safetensors(entry))


def test_a_vocabulary_from_llama_cpps_converter_matches_too(archive):
    llama = binding()
    params = llama.llama_model_default_params()
    params.vocab_only = True
    path = archive / "models/ggml-vocab-bert-bge.gguf"  # It has BERT's vocabulary, as MiniLM does.
    vocabulary = WordPieceVocabulary(llama.llama_model_load_from_file(bytes(path), params), {})
    assert_matches(vocabulary, models.safetensors(models.MINILM))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("switches", "recorded"),
    [
        ({"lowercase": False}, True),
        ({"lowercase": False}, False),
        ({"strip_accents": False, "handle_chinese_chars": False}, True),
    ],
)
def test_a_cased_or_accented_bert_keeps_its_normaliser(tmp_path, switches, recorded):
    folder = shutil.copytree(models.safetensors(models.MINILM), tmp_path / "bert")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["normalizer"] |= switches
    if not spec["normalizer"]["lowercase"]:
        pieces = spec["model"]["vocab"].items()
        spec["model"]["vocab"] = {
            p.title() if n >= 1996 and n % 2 == 0 else p: n for p, n in pieces
        }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    convert(folder, path := tmp_path / "bert.gguf", "F16")
    if not recorded:
        path = rewritten(path, tmp_path / "older.gguf", without="normalizer")
    assert_matches(Embedder(plan_load(path, EngineOptions())).vocabulary, folder)


@pytest.mark.heavy
def test_a_reranker_without_its_pooler_is_refused_with_the_fix(tmp_path):
    path = rewritten(models.gguf(models.MS_MARCO), tmp_path / "r.gguf", r"^cls\.(weight|bias)")
    assert "cls.output.weight" in [tensor.name for tensor in gguf.GGUFReader(path).tensors]
    with pytest.raises(ModelError, match=r"lacks its pooler.*safetensors"):
        Reranker(plan_load(path, EngineOptions()))

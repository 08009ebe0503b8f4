"""Word, Excel, PowerPoint, OpenDocument, RTF and EPUB files as Markdown. This runs in the sandbox.

anydoc does the conversion. It writes 10⁶ as 106, and drops headers, footers and some of Word's
symbols, so this module puts those into the file as plain text first, or reads them itself.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import anydoc
from lxml import etree

from simonlm.chat.media.documents import WINGDINGS, marked
from simonlm.errors import BadRequest

MAX_UNPACKED_BYTES = 2**28
MAX_CHARACTERS = 2**24
RAISE, LOWER, END = "\uf7f0", "\uf7f1", "\uf7f2"
"""These private-use characters enclose raised or lowered text on its way through anydoc."""
SCRIPT_STARTS = {
    **dict.fromkeys(["superscript", "super", "sup", "up"], RAISE),
    **dict.fromkeys(["subscript", "sub", "dn"], LOWER),
}
SCRIPT = re.compile(f"([{RAISE}{LOWER}])([^{RAISE}-{END}]*)({END}(?:\\1[^{RAISE}-{END}]*{END})*)")
"""An editor may split one exponent into several runs."""
NEEDS_MENDING = re.compile(
    rb'vertAlign|baseline="-?[1-9]|<su[bp][ >]|:(span|rStyle|sym|noBreakHyphen|checkBox|vanish)\b'
)
STYLE_PARTS = {"word/styles.xml", "styles.xml"}
RTF_SCRIPT = re.compile(
    rb"(\\(super|sub|up(?=[1-9])|dn(?=[1-9]))\d*\b(?:\s|\\(?!u-?\d|nosupersub|plain)[a-z]+-?\d*)*+)"
    rb"((?:[^\\{}]|\\'..|\\u-?\d+)++)"
)
SYMBOL_FONT = dict(
    zip(
        "abgdezhqiklmnxoprstufcywGDQLXPSFYW\xa3\xb3\xb0\xb1\xb4\xb8\xb9\xbb\xa5\xae\xb7-",
        "αβγδεζηθικλμνξοπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥°±×÷≠≈∞→•−",
        strict=True,
    )
)
UNREAD_SYMBOL = re.compile("[\uf021-\uf0ff]")
"""Word gives a symbol font's characters these code points."""
RTF_MARGIN = re.compile(rb"(?<={)\\(header|footer)[lrf]?\b")
MARGIN_PARTS = {
    "docx": r"word/(header|footer|comments)\d*\.xml",
    "xlsx": r"xl/(drawings/drawing|comments/comment|comments)\d*\.xml",
    "odt": r"styles\.xml",
}
"""The parts of a package that hold text beside the body, which anydoc doesn't read."""
MARGIN_LABELS = {
    **dict.fromkeys(["hdr", "header"], "Header"),
    **dict.fromkeys(["ftr", "footer"], "Footer"),
    "comment": "Comment",
    "txBody": "Text box",
}
UNCALCULATED_CELL = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")
PICTURES = "has pictures, which were left out; to show them to a vision model, save it as a PDF"
FORMULAS = "has formulas with no saved result, which were left blank; open it, and save it again"
SYMBOLS = "has characters of a symbol font that couldn't be read; save it as a PDF"
OLD_FORMAT = "is in a format whose superscripts and headers aren't read; save it as .{}x"


@dataclass
class _Notes:
    """What is gathered from a file beside anydoc's text."""

    margins: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)
    """What the text lacks. Each is a sentence without its subject, which is the file."""


def read_document(data: bytes) -> tuple[str, list[str]] | None:
    """Return the text and its warnings, or None if the file is an archive of some other kind."""
    form = anydoc.format_from_bytes(data)
    notes = _Notes()
    try:
        if form == "rtf":
            data = RTF_SCRIPT.sub(_enclosed_rtf, RTF_MARGIN.sub(b"", data))
        elif form and data.startswith(b"PK"):
            data = _prepared_package(data, form, notes)
        elif form in ("doc", "ppt"):
            notes.warnings.add(OLD_FORMAT.format(form))
        # An encrypted file doesn't show its format, and only a reader says that it is encrypted.
        text = anydoc.to_markdown_bytes(data, form or "docx", ocr="reject")
        if form != "xlsx" and anydoc.to_document(data, form or "docx").assets:
            notes.warnings.add(PICTURES)
    except anydoc.EncryptedError:
        raise BadRequest("it is encrypted; save a copy without a password") from None
    except anydoc.ResourceLimitError as error:
        raise BadRequest(f"it is too large to read ({error.limit}); send a part of it") from None
    except (
        anydoc.ConvertError,
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        RuntimeError,
        ValueError,
    ):
        is_cut_short = data.startswith(b"PK") and not zipfile.is_zipfile(io.BytesIO(data))
        if not (form or is_cut_short):
            return None
        raise BadRequest("it is damaged; open it, and save it again") from None
    text = "\n\n".join([text.strip(), *dict.fromkeys(notes.margins)]).strip()
    text = SCRIPT.sub(_marked_script, text)
    if UNREAD_SYMBOL.search(text):
        notes.warnings.add(SYMBOLS)
    if len(text) > MAX_CHARACTERS:
        raise BadRequest(f"it has over {MAX_CHARACTERS:,} characters; send a part of it")
    return text, sorted(notes.warnings)


def _prepared_package(data: bytes, form: str, notes: _Notes) -> bytes:
    """Return the ZIP package with its text mended."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as package, zipfile.ZipFile(output, "w") as prepared:
        if sum(entry.file_size for entry in package.infolist()) > MAX_UNPACKED_BYTES:
            raise BadRequest(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes; send a part of it")
        styles: dict[str, str] = {}
        for name in STYLE_PARTS.intersection(package.namelist()):
            if (root := _parsed(package.read(name))) is not None:
                styles |= _style_positions(root)
        for name in dict.fromkeys(package.namelist()):
            part = package.read(name)
            if name.startswith(("xl/media/", "xl/charts/")):
                notes.warnings.add(PICTURES)
            if name.startswith("xl/worksheets/") and UNCALCULATED_CELL.search(part):
                notes.warnings.add(FORMULAS)
            has_margins = form in MARGIN_PARTS and re.fullmatch(MARGIN_PARTS[form], name)
            if (has_margins or NEEDS_MENDING.search(part)) and (root := _parsed(part)) is not None:
                if form == "docx":
                    _mend_word_runs(root)
                _enclose_scripts(root, styles)
                part = etree.tostring(root.getroottree(), encoding="utf-8")
                notes.margins += _margins(root) if has_margins else ()
            prepared.writestr(name, part)
    return output.getvalue()


def _parsed(part: bytes) -> Any:
    try:
        return etree.fromstring(part, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError:
        return None


def _enclose_scripts(root: Any, styles: dict[str, str]) -> None:
    for element, position in _scripts(root, styles | _style_positions(root)):
        if position in SCRIPT_STARTS and element is not None and element.text:
            element.text = SCRIPT_STARTS[position] + element.text + END


def _mend_word_runs(root: Any) -> None:
    """Drop hidden text, and write symbols, unbreakable hyphens and tick boxes as text."""
    for run in root.findall(".//{*}r"):
        if _is_on(run.find("{*}rPr/{*}vanish")):
            run.clear()
        for index, child in enumerate(list(run)):
            if text := _word_character(child):
                plain = etree.Element(etree.QName(etree.QName(run).namespace, "t"))
                plain.text = text
                if child.find("{*}ffData") is None:
                    run.replace(child, plain)
                else:  # What follows the start of a field is its instruction, which isn't shown.
                    run.insert(index, plain)


def _word_character(element: Any) -> str:
    if (box := element.find("{*}ffData/{*}checkBox")) is not None:
        state = box.find("{*}checked")
        return "☒" if _is_on(box.find("{*}default") if state is None else state) else "☐"
    if str(element.tag).endswith("}noBreakHyphen"):
        return "-"
    if not (str(element.tag).endswith("}sym") and (code := _attribute(element, "char"))):
        return ""
    byte, font = int(code, 16) & 0xFF, _attribute(element, "font")
    private = chr(0xF000 + byte)
    known = {"Symbol": SYMBOL_FONT.get(chr(byte)), "Wingdings": WINGDINGS.get(private)}
    return known.get(font) or private


def _is_on(switch: Any) -> bool:
    return switch is not None and _attribute(switch, "val") not in ("0", "false", "off")


def _scripts(root: Any, styles: dict[str, str]) -> Iterator[tuple[Any, str]]:
    """Each element whose text may be raised or lowered, with the position that it is given."""
    for properties in root.iterfind(".//{*}r/{*}rPr"):
        text = properties.getparent().find("{*}t")
        if (alignment := properties.find("{*}vertAlign")) is not None:  # Word and Excel use this.
            yield text, _attribute(alignment, "val")
        elif (style := properties.find("{*}rStyle")) is not None:
            yield text, styles.get(_attribute(style, "val"), "")
        else:  # PowerPoint gives an offset.
            yield text, _position(properties.get("baseline", ""))
    for span in root.iterfind(".//{*}span"):
        yield span, styles.get(_attribute(span, "style-name"), "")
    for element in root.iter("{*}sup", "{*}sub"):  # EPUB is XHTML.
        yield element, etree.QName(element).localname


def _style_positions(root: Any) -> dict[str, str]:
    """The position that each of Word's or OpenDocument's styles gives its text."""
    positions = {}
    for style in root.iterfind(".//{*}style"):
        if (alignment := style.find("{*}rPr/{*}vertAlign")) is not None:
            positions[_attribute(style, "styleId")] = _attribute(alignment, "val")
        elif (text := style.find("{*}text-properties")) is not None:
            positions[_attribute(style, "name")] = _position(_attribute(text, "text-position"))
    return positions


def _position(offset: str) -> str:
    """An offset is a signed number, or in OpenDocument `super` or `sub`, and then a font size."""
    if re.match("super|[1-9]", offset):
        return "superscript"
    return "subscript" if re.match("sub|-[1-9]", offset) else ""


def _attribute(element: Any, name: str) -> str:
    """An attribute's value in any namespace, since strict Office files have their own."""
    values = (value for key, value in element.items() if key.rpartition("}")[2] == name)
    return str(next(values, ""))


def _margins(root: Any) -> Iterator[str]:
    for margin in root.iter(*(f"{{*}}{tag}" for tag in MARGIN_LABELS)):
        # A field's instruction and a drawing's position are text to XML, but not to a reader.
        unseen = "{*}instrText", "{*}Fallback", "{*}posOffset", "{*}align", "{*}delText"
        etree.strip_elements(margin, *unseen, with_tail=False)
        for space in margin.iter("{*}p", "{*}tab", "{*}s", "{*}br", "{*}line-break"):
            space.tail = f" {space.tail or ''}"
        if text := " ".join("".join(margin.itertext()).split()):
            yield f"{MARGIN_LABELS[etree.QName(margin).localname]}: {text}"


def _enclosed_rtf(match: re.Match[bytes]) -> bytes:
    start, end = (rb"{\uc0\u%d}" % ord(mark) for mark in (SCRIPT_STARTS[match[2].decode()], END))
    return match[1] + start + match[3] + end


def _marked_script(match: re.Match[str]) -> str:
    text = match[2] + match[3].replace(match[1], "").replace(END, "")
    return marked(text, 1 if match[1] == RAISE else -1) if text.strip() else text

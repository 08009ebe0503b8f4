"""Word, Excel, PowerPoint, OpenDocument, RTF and EPUB files as Markdown. This runs in the sandbox.

anydoc does the conversion. It drops a page's header and footer, and writes 10⁶ as 106, so this
module reads the first two itself and marks raised and lowered text before anydoc gets the file.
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

from simonlm.chat.media.documents import marked
from simonlm.errors import BadRequest

MAX_UNPACKED_BYTES = 2**28
MAX_CHARACTERS = 2**24
RISES = {"superscript": 1, "super": 1, "sup": 1, "subscript": -1, "sub": -1}
HAS_SCRIPTS = re.compile(rb'vertAlign|baseline="-?[1-9]|text-position|<su[bp][ >]')
RTF_SCRIPT = re.compile(
    rb"(\\(super|sub)\b(?:\s|\\(?!u\d|nosupersub|plain)[a-z]+-?\d*)*+)([^\\{}]+)"
)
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
            data = RTF_SCRIPT.sub(_marked_rtf, RTF_MARGIN.sub(b"", data))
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
    except (anydoc.ConvertError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        is_cut_short = data.startswith(b"PK") and not zipfile.is_zipfile(io.BytesIO(data))
        if not (form or is_cut_short):
            return None
        raise BadRequest("it is damaged; open it, and save it again") from None
    text = "\n\n".join([text.strip(), *dict.fromkeys(notes.margins)]).strip()
    if len(text) > MAX_CHARACTERS:
        raise BadRequest(f"it has over {MAX_CHARACTERS:,} characters; send a part of it")
    return text, sorted(notes.warnings)


def _prepared_package(data: bytes, form: str, notes: _Notes) -> bytes:
    """Return the ZIP package with its raised and lowered text marked."""
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as package, zipfile.ZipFile(output, "w") as prepared:
        if sum(entry.file_size for entry in package.infolist()) > MAX_UNPACKED_BYTES:
            raise BadRequest(f"it unpacks to over {MAX_UNPACKED_BYTES:,} bytes; send a part of it")
        for name in dict.fromkeys(package.namelist()):
            part = package.read(name)
            if name.startswith("xl/media/"):
                notes.warnings.add(PICTURES)
            if name.startswith("xl/worksheets/") and UNCALCULATED_CELL.search(part):
                notes.warnings.add(FORMULAS)
            has_margins = form in MARGIN_PARTS and re.fullmatch(MARGIN_PARTS[form], name)
            if (has_margins or HAS_SCRIPTS.search(part)) and (root := _parsed(part)) is not None:
                _mark_scripts(root)
                part = etree.tostring(root.getroottree(), encoding="utf-8")
                notes.margins += _margins(root) if has_margins else ()
            prepared.writestr(name, part)
    return output.getvalue()


def _parsed(part: bytes) -> Any:
    try:
        return etree.fromstring(part, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError:
        return None


def _mark_scripts(root: Any) -> None:
    for element, position in _scripts(root):
        if position in RISES and element is not None and (element.text or "").strip():
            element.text = marked(element.text, RISES[position])


def _scripts(root: Any) -> Iterator[tuple[Any, str]]:
    """Each element whose text may be raised or lowered, with the position that it is given."""
    for properties in root.iterfind(".//{*}r/{*}rPr"):
        text = properties.getparent().find("{*}t")
        if (alignment := properties.find("{*}vertAlign")) is not None:  # Word and Excel use this.
            yield text, _attribute(alignment, "val")
        else:  # PowerPoint gives an offset.
            yield text, _position(properties.get("baseline", ""))
    open_document_styles = {
        _attribute(properties.getparent(), "name"): _attribute(properties, "text-position")
        for properties in root.iterfind(".//{*}style/{*}text-properties")
    }
    for span in root.iterfind(".//{*}span"):
        yield span, _position(open_document_styles.get(_attribute(span, "style-name"), ""))
    for element in root.iter("{*}sup", "{*}sub"):  # EPUB is XHTML.
        yield element, etree.QName(element).localname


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


def _marked_rtf(match: re.Match[bytes]) -> bytes:
    if not match[3].strip():
        return match[0]
    text = marked(match[3].decode("latin-1"), RISES[match[2].decode()])
    escaped = "".join(c if ord(c) < 256 else rf"{{\uc0\u{ord(c)}}}" for c in text)
    return match[1] + escaped.encode("latin-1")

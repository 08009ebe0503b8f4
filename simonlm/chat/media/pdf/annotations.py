"""What was added to a page: a form's values and ticks, typed text, comments and drawings."""

import ctypes
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pypdfium2 import raw

from simonlm.chat.media.pdf.geometry import turned
from simonlm.chat.media.pdf.spans import Span, Text

FONT_SIZE = 10.0
"""What is typed on a page is placed as if it had this size."""
HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
IGNORED = raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP
DRAWINGS = (
    raw.FPDF_ANNOT_INK,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_LINE,
    raw.FPDF_ANNOT_SQUARE,
    raw.FPDF_ANNOT_CIRCLE,
    raw.FPDF_ANNOT_POLYGON,
    raw.FPDF_ANNOT_POLYLINE,
    raw.FPDF_ANNOT_STRIKEOUT,
)
TICKED, UNTICKED = "[x]", "[ ]"


@dataclass
class Annotations:
    spans: list[Span] = field(default_factory=list)
    """These are in the direction of the page's main text."""
    comments: list[str] = field(default_factory=list)
    has_drawing: bool = False


def read_annotations(page: Any, text: Text) -> Annotations:
    found = Annotations()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind not in IGNORED and not raw.FPDFAnnot_GetFlags(annotation) & HIDDEN:
            contents = _entry(annotation, b"Contents")
            if kind == raw.FPDF_ANNOT_WIDGET:
                value = _field_value(page.formenv, annotation)
                found.has_drawing |= value is None
                found.spans += _placed(value or "", annotation, text)
            elif kind == raw.FPDF_ANNOT_FREETEXT:
                has_appearance = bool(raw.FPDFAnnot_HasKey(annotation, b"AP"))
                found.has_drawing |= not contents and has_appearance
                found.spans += _placed(contents, annotation, text)
            else:
                found.has_drawing |= kind in DRAWINGS
                found.comments += [contents] if contents else []
        raw.FPDFPage_CloseAnnot(annotation)
    return found


def _field_value(form: Any, widget: Any) -> str | None:
    """None for a field that shows something but has no value to say what, as a signature does."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    state = _entry(widget, b"AS")
    if kind == raw.FPDF_FORMFIELD_PUSHBUTTON:
        return ""
    if state not in ("", "Off"):  # The state picks the appearance, which is what a reader sees.
        return TICKED
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        # PDFium turns off a box that has no appearance, so its value counts too.
        return UNTICKED if _entry(widget, b"V") in ("", "Off") else TICKED
    if state:
        return UNTICKED
    if kind == raw.FPDF_FORMFIELD_SIGNATURE:
        return None if raw.FPDFAnnot_HasKey(widget, b"V") else ""
    if kind == -1:  # Merging files often leaves fields without their form.
        return _entry(widget, b"V")
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        labels = [
            _string(raw.FPDFAnnot_GetOptionLabel, form, widget, option)
            for option in range(raw.FPDFAnnot_GetOptionCount(form, widget))
            if raw.FPDFAnnot_IsOptionSelected(form, widget, option)
        ]
        if labels:
            return ", ".join(labels)
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    flags = raw.FPDFAnnot_GetFormFieldFlags(form, widget)
    return "*" * len(value) if flags & raw.FPDF_FORMFLAG_TEXT_PASSWORD else value


def _placed(value: str, annotation: Any, text: Text) -> list[Span]:
    """The value as a span on the line of the nearest text that is level with its box."""
    if not value:
        return []
    rect = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rect)
    box = np.sort([[rect.left, rect.bottom], [rect.right, rect.top]], axis=0).reshape(1, 4)
    left, bottom, right, top = turned(box, text.angle)[0].tolist()
    baseline = max((bottom + top) / 2, top - FONT_SIZE) - FONT_SIZE / 3

    def distance(span: Span) -> float:
        across = max(span.left - right, left - span.right, 0)
        return float(across / 20 + abs(span.baseline - baseline))

    level = [
        span
        for span in text.spans.get(text.angle, ())
        if bottom < span.baseline + span.size / 3 < top
    ]
    label = min(level, key=distance, default=None)
    right = min(right, left + len(value) * FONT_SIZE / 2)
    return [Span(value, left, right, label.baseline if label else baseline, FONT_SIZE, -1)]


def _entry(annotation: Any, key: bytes) -> str:
    return _string(raw.FPDFAnnot_GetStringValue, annotation, key)


def _string(function: Any, *arguments: Any) -> str:
    """Call a function that writes UTF-16, and give its text on one line."""
    length = function(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (length // 2))()
    function(*arguments, buffer, length)
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").split())

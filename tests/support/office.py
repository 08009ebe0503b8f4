"""The smallest office files of each format that hold a raised digit and a table."""

import io
import zipfile

OOXML = "http://schemas.openxmlformats.org"
ODF = "urn:oasis:names:tc:opendocument:xmlns"
ROWS = [["Item", "Debit", "Credit"], ["Rent", "500", ""], ["Pay", "", "500"]]


def package(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def table(row, cell):
    return "".join(row.replace("@", "".join(cell.replace("@", c) for c in cells)) for cells in ROWS)


def relationships(kind, target):
    link = f'Id="r" Type="{OOXML}/officeDocument/2006/relationships/{kind}" Target="{target}"'
    space = f"{OOXML}/package/2006/relationships"
    return f'<Relationships xmlns="{space}"><Relationship {link}/></Relationships>'


def docx(more=None, runs=""):
    space = f'xmlns:w="{OOXML}/wordprocessingml/2006/main"'
    up = '<w:rPr><w:vertAlign w:val="superscript"/></w:rPr>'
    raised = f"<w:r>{up}<w:t>6</w:t></w:r>"
    rows = table("<w:tr>@</w:tr>", "<w:tc><w:p><w:r><w:t>@</w:t></w:r></w:p></w:tc>")
    body = f"<w:p><w:r><w:t>10</w:t></w:r>{raised}{runs}</w:p><w:tbl>{rows}</w:tbl>"
    footer = "<w:p><w:r><w:t>IBAN 12</w:t><w:instrText>PAGE</w:instrText></w:r></w:p>"
    parts = {
        "word/document.xml": f"<w:document {space}><w:body>{body}</w:body></w:document>",
        "word/styles.xml": f'<w:styles {space}><w:style w:styleId="up">{up}</w:style></w:styles>',
        "word/footer1.xml": f"<w:ftr {space}>{footer}</w:ftr>",
    }
    return package(parts | (more or {}))


def xlsx(more_cells="", more_parts=None):
    spaces = f'xmlns="{OOXML}/spreadsheetml/2006/main" '
    spaces += f'xmlns:r="{OOXML}/officeDocument/2006/relationships"'
    power = '<r><t>10</t></r><r><rPr><vertAlign val="superscript"/></rPr><t>6</t></r>'
    rows = table("<row>@</row>", '<c t="inlineStr"><is><t>@</t></is></c>')
    rows += f'<row><c t="inlineStr"><is>{power}</is></c>{more_cells}</row>'
    sheets = '<sheets><sheet name="May" sheetId="1" r:id="r"/></sheets>'
    return package(
        {
            "xl/workbook.xml": f"<workbook {spaces}>{sheets}</workbook>",
            "xl/_rels/workbook.xml.rels": relationships("worksheet", "worksheets/1.xml"),
            "xl/worksheets/1.xml": f"<worksheet {spaces}><sheetData>{rows}</sheetData></worksheet>",
            **(more_parts or {}),
        }
    )


def pptx():
    spaces = f'xmlns:p="{OOXML}/presentationml/2006/main" xmlns="{OOXML}/drawingml/2006/main" '
    spaces += f'xmlns:r="{OOXML}/officeDocument/2006/relationships"'
    power = '<p><r><t>10</t></r><r><rPr baseline="30000"/><t>6</t></r></p>'
    rows = table("<tr>@</tr>", "<tc><txBody><p><r><t>@</t></r></p></txBody></tc>")
    shapes = f"<p:sp><p:txBody>{power}</p:txBody></p:sp><p:graphicFrame><graphic><graphicData>"
    shapes += f"<tbl>{rows}</tbl></graphicData></graphic></p:graphicFrame>"
    slides = '<p:sldIdLst><p:sldId id="256" r:id="r"/></p:sldIdLst>'
    return package(
        {
            "ppt/presentation.xml": f"<p:presentation {spaces}>{slides}</p:presentation>",
            "ppt/_rels/presentation.xml.rels": relationships("slide", "1.xml"),
            "ppt/1.xml": f"<p:sld {spaces}><p:cSld><p:spTree>{shapes}</p:spTree></p:cSld></p:sld>",
        }
    )


def odt():
    spaces = " ".join(f'xmlns:{n}="{ODF}:{n}:1.0"' for n in ("office", "text", "style", "table"))
    style = '<style:style style:name="up"><style:text-properties style:text-position="super 58%"/>'
    cell = "<table:table-cell><text:p>@</text:p></table:table-cell>"
    body = '<text:p>10<text:span text:style-name="up">6</text:span></text:p>'
    body += f"<table:table>{table('<table:table-row>@</table:table-row>', cell)}</table:table>"
    content = f"<office:automatic-styles>{style}</style:style></office:automatic-styles>"
    content += f"<office:body><office:text>{body}</office:text></office:body>"
    footer = "<style:footer><text:p>IBAN 12</text:p></style:footer>"
    return package(
        {
            "mimetype": "application/vnd.oasis.opendocument.text",
            "content.xml": f"<office:document-content {spaces}>{content}</office:document-content>",
            "styles.xml": f"<office:document-styles {spaces}>{footer}</office:document-styles>",
        }
    )


def epub():
    root = '<rootfiles><rootfile full-path="a.opf"/></rootfiles>'
    item = '<item id="a" href="a.xhtml" media-type="application/xhtml+xml"/>'
    contents = f'<manifest>{item}</manifest><spine><itemref idref="a"/></spine>'
    body = f"<p>10<sup>6</sup></p><table>{table('<tr>@</tr>', '<td>@</td>')}</table>"
    return package(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": f"<container>{root}</container>",
            "a.opf": f'<package xmlns="http://www.idpf.org/2007/opf">{contents}</package>',
            "a.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body>{body}</body></html>',
        }
    )


def rtf():
    rows = table(r"\trowd\cellx1\cellx2\cellx3 @\row", r"\intbl @\cell ")
    return (r"{\rtf1{\footer IBAN 12\par}10{\super\insrsid7 6}\par" + rows + "}").encode()

"""Small PDFs, written by hand so that they depend on nothing of the library that reads them."""

import hashlib

PICTURE = "q 200 0 0 200 50 300 cm BI /W 1 /H 1 /BPC 8 /CS /RGB /F /AHx ID ff0000> EI Q"
_PADDING = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")
_ID = b"0123456789abcdef"


def text(words, y=700):
    return f"BT /F 12 Tf 72 {y} Td ({words}) Tj ET "


def pdf(*pages, page_entries="", trailer=""):
    """Each page is its content stream."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for content in pages:
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents {len(objects) + 2} 0 R {page_entries}"
        objects.append(f"<< {page} /Resources << /Font << /F 3 0 R >> >> >>")
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    file = "%PDF-1.4\n"
    table = ""
    for number, body in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    ending = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {size}\n0000000000 65535 f \n{table}{ending}".encode("latin-1")


def encrypted(password):
    """A blank page under the standard's 40-bit scheme. With an empty password any viewer opens it."""
    owner = bytes(32)
    permissions = (-64).to_bytes(4, "little", signed=True)
    key = hashlib.md5((password.encode() + _PADDING)[:32] + owner + permissions + _ID).digest()[:5]
    handler = f"/Filter /Standard /V 1 /R 2 /P -64 /O <{owner.hex()}> /U <{_rc4(key, _PADDING).hex()}>"
    return pdf("", trailer=f"/Encrypt << {handler} >> /ID [<{_ID.hex()}> <{_ID.hex()}>]")


def _rc4(key, data):
    state = list(range(256))
    j = 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    j = 0
    output = bytearray()
    for i, byte in enumerate(data, 1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        output.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(output)

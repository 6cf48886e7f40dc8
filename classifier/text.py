"""Text files, as people's editors and spreadsheets encode them."""

import codecs


def decode_text(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    for zeros, encoding in ((data[1:8:2], "utf-16-le"), (data[0:8:2], "utf-16-be")):
        if zeros == bytes(4):
            return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")

"""Encode test data in the binary formats that datasets use."""

import io
import random
import tarfile
from xml.sax.saxutils import escape

import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl import Workbook
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin


def encode_png(seed):
    stream = io.BytesIO()
    Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(192)).save(stream, "PNG")
    return stream.getvalue()


def encode_xmp(description="", **translations):
    """Encode a packet with a rating, a keyword, a face region that has its own description, and the texts."""
    texts = ({"x-default": description} if description else {}) | translations
    items = "".join(f'<rdf:li xml:lang="{key}">{escape(text)}</rdf:li>' for key, text in texts.items())
    return f"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:e="urn:editor" e:Rating="4">
   <dc:description><rdf:Alt>{items}</rdf:Alt></dc:description>
   <dc:subject><rdf:Bag><rdf:li>harbor</rdf:li></rdf:Bag></dc:subject>
   <e:Region><rdf:Description dc:description="A face."/></e:Region>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>""".encode()


def write_photo(path, exif_text="", xmp_text=""):
    """Write an image, in the format of the suffix of `path`, with descriptions in its metadata."""
    image = Image.frombytes("RGB", (16, 16), random.Random(path.name).randbytes(768))
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = exif_text.encode()
    packet = encode_xmp(xmp_text)
    if path.suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, exif=exif.tobytes(), xmp=packet)
    elif path.suffix == ".tif":
        image.save(path, tiffinfo={**exif, TiffImagePlugin.XMP: packet})
    else:
        chunks = PngImagePlugin.PngInfo()
        chunks.add_itxt("XML:com.adobe.xmp", packet.decode())
        image.save(path, exif=exif.tobytes(), xmp=packet, pnginfo=chunks)


def encode_tar(members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return stream.getvalue()


def encode_table(table, table_format):
    """Encode `table` as `parquet`, `arrow` (the streaming format) or `file.arrow` (the file format)."""
    stream = io.BytesIO()
    if table_format == "parquet":
        pq.write_table(table, stream)
    else:
        create_writer = pa.ipc.new_file if table_format == "file.arrow" else pa.ipc.new_stream
        with create_writer(stream, table.schema) as writer:
            writer.write_table(table)
    return stream.getvalue()


def encode_parquet(records):
    return encode_table(pa.Table.from_pylist(records), "parquet")


def encode_arrow(records):
    return encode_table(pa.Table.from_pylist(records), "arrow")


def encode_workbook(rows_by_sheet):
    workbook = Workbook()
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()

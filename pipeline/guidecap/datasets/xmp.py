"""Read and set the caption of an XMP packet, which is the property `dc:description`."""

from collections.abc import Iterator
from pathlib import Path
from xml.dom.minidom import Document, Element, Text
from xml.parsers.expat import ExpatError

from defusedxml import DefusedXmlException, minidom

from guidecap.base.errors import UserError, format_choices

RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
DUBLIN_CORE = "http://purl.org/dc/elements/1.1/"
DEFAULT_LANGUAGE = "x-default"

_EMPTY_PACKET = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{RDF}"/></x:xmpmeta>'.encode()


class XmpError(UserError):
    """An XMP packet is invalid or ambiguous. It has no `location`: the caller adds the file."""


def get_xmp_paths(image: str | Path) -> tuple[Path, Path]:
    """Return the two sidecar paths of `dog.jpg`: Lightroom's `dog.xmp` and darktable's `dog.jpg.xmp`."""
    return Path(image).with_suffix(".xmp"), Path(f"{image}.xmp")


def read_descriptions(packet: bytes) -> dict[str, str]:
    """Return the non-blank descriptions in `packet` by language, each on one line."""
    texts: dict[str, str] = {}
    for resource in _find_children(_parse_packet(packet)[1], RDF, "Description"):
        texts_of_resource = [(DEFAULT_LANGUAGE, resource.getAttributeNS(DUBLIN_CORE, "description"))]
        for description in _find_children(resource, DUBLIN_CORE, "description"):
            for element in description, *description.getElementsByTagNameNS(RDF, "li"):
                text = "".join(node.data for node in element.childNodes if isinstance(node, Text))
                texts_of_resource.append((element.getAttribute("xml:lang").lower() or DEFAULT_LANGUAGE, text))
        texts |= {language: " ".join(text.split()) for language, text in texts_of_resource if text.strip()}
    return texts


def select_description(texts: dict[str, str]) -> str:
    """Return the description in the default language, or else the only one, or else an empty string."""
    if DEFAULT_LANGUAGE not in texts and len(set(texts.values())) > 1:
        raise XmpError(
            f"the description's language may be {format_choices(texts)}",
            hint=f"Mark one as {DEFAULT_LANGUAGE}.",
        )
    return texts.get(DEFAULT_LANGUAGE) or next(iter(texts.values()), "")


def set_description(packet: bytes, text: str) -> bytes:
    """Return `packet`, which may be empty, with `text` as its only description and all its other fields."""
    document, graph = _parse_packet(packet)
    resources = list(_find_children(graph, RDF, "Description"))
    for resource in resources:
        if resource.hasAttributeNS(DUBLIN_CORE, "description"):
            resource.removeAttributeNS(DUBLIN_CORE, "description")
        for description in list(_find_children(resource, DUBLIN_CORE, "description")):
            resource.removeChild(description)

    def append_element(parent: Element, name: str, attributes: dict[str, str]) -> Element:
        element = parent.appendChild(document.createElement(name))
        for attribute, value in attributes.items():
            element.setAttribute(attribute, value)
        return element

    # The prefixes are declared on the new elements, because the packet may bind them differently.
    if not resources:
        resources.append(append_element(graph, "rdf:Description", {"xmlns:rdf": RDF, "rdf:about": ""}))
    description = append_element(resources[0], "dc:description", {"xmlns:dc": DUBLIN_CORE, "xmlns:rdf": RDF})
    item = append_element(
        append_element(description, "rdf:Alt", {}), "rdf:li", {"xml:lang": DEFAULT_LANGUAGE}
    )
    item.appendChild(document.createTextNode(text))
    return document.toxml(encoding="utf-8") + b"\n"


def _parse_packet(packet: bytes) -> tuple[Document, Element]:
    """Return the document and its `rdf:RDF` element. An embedded packet may be padded with NUL bytes."""
    is_utf8 = b"\0" not in packet[:4]
    content = packet.rstrip(b"\0").strip() if is_utf8 else packet
    try:
        document = minidom.parseString(content or _EMPTY_PACKET, forbid_dtd=True)
        graphs = document.getElementsByTagNameNS(RDF, "RDF")
    except DefusedXmlException:
        raise XmpError("the XMP has a document type declaration", hint="Remove it.") from None
    except (ExpatError, LookupError, ValueError, RecursionError) as error:
        raise XmpError(f"the XMP is invalid XML ({error})", hint="Correct or remove it.") from None
    if not graphs:
        raise XmpError("the XMP has no rdf:RDF element", hint="Correct or remove it.")
    return document, graphs[0]


def _find_children(parent: Element, namespace: str, name: str) -> Iterator[Element]:
    """Yield direct children only: a nested description belongs to a face region or another document."""
    for node in parent.childNodes:
        if isinstance(node, Element) and (node.namespaceURI, node.localName) == (namespace, name):
            yield node

"""XML, in whatever encoding it declares, and without entities."""

import re
from pathlib import Path
from typing import Any

from lxml import etree

from stepcell.datasets.labels.layouts import head
from stepcell.runtime.errors import InputError

Element = Any


def root_tag(file: Path) -> str:
    """The first tag, in lower case and without parsing. Empty if there is none."""
    match = re.search(r"<([A-Za-z_][\w.-]*)", re.sub(r"<!--.*?(-->|\Z)", "", head(file), flags=re.S))
    return match[1].lower() if match else ""


def read_xml(file: Path, most_bytes: int) -> Element:
    """The root element."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        if file.stat().st_size > most_bytes:
            raise InputError(f"{file}: exceeds the limit of {most_bytes >> 20} MB. Split it.")
        root = etree.fromstring(file.read_bytes().lstrip(), parser)
    except (OSError, etree.LxmlError) as error:
        cause = " ".join(str(getattr(error, "msg", error)).split())
        fix = "Declare its true encoding, or save it as UTF-8" if "encod" in cause else "Fix or remove it"
        raise InputError(f"{file}: cannot be read as XML ({cause}). {fix}.") from None
    if root.getroottree().docinfo.doctype:
        raise InputError(f"{file}: has a DOCTYPE, which could define entities. Remove that.")
    return root

"""Files with the same bytes are kept on one side of a split, so stand-ins for different pictures must differ."""

import hashlib
import os
import struct


def distinct(path):
    """Give an image or a video bytes of its own, in a trailer that readers pass over."""
    own = hashlib.sha256(os.fsencode(path)).digest()[:8]  # of one length, wherever the tests run
    with path.open("ab") as stream:
        stream.write(struct.pack(">I", 8 + len(own)) + b"free" + own)
    return path

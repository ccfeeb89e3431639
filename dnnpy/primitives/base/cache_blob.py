"""The cache blob: a primitive's compiled programs, as checksummed data.

Version 1 is, in order: MAGIC; the format version and the header's length, as little-endian u32;
a JSON header, {"dnnpy", "device", "driver", "programs": [[digest, length], ...]}; the binaries;
and the SHA-256 of all that. Later versions keep the first two fields and the checksum.
"""

import hashlib
import json
import struct
from collections.abc import Mapping

from ..._core.device_facts import DeviceFacts
from ..._core.errors import InvalidArguments
from ..._core.version import __version__

MAGIC = b"dnnpyblb"
FORMAT_VERSION = 1
_PREFIX = struct.Struct("<8sII")
_CHECKSUM_BYTES = 32


def write_blob(binaries: Mapping[str, bytes], facts: DeviceFacts) -> bytes:
    programs = [[digest, len(binary)] for digest, binary in binaries.items()]
    origin = {"dnnpy": __version__, "device": facts.name, "driver": facts.driver}
    header = json.dumps({**origin, "programs": programs}).encode()
    body = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(header)) + header + b"".join(binaries.values())
    return body + hashlib.sha256(body).digest()


def read_blob(blob: bytes) -> tuple[dict[str, bytes], str]:
    """The binaries by digest (none if another release made them), and their origin in words."""
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise InvalidArguments(f"cache_blob must be bytes, not {type(blob).__name__}")
    blob = bytes(blob)
    if not blob.startswith(MAGIC):
        raise InvalidArguments(f"cache_blob is not a dnnpy cache blob: it starts with {blob[:8]!r}")
    body, checksum = blob[:-_CHECKSUM_BYTES], blob[-_CHECKSUM_BYTES:]
    if hashlib.sha256(body).digest() != checksum:
        raise InvalidArguments("cache_blob is damaged or cut short: its checksum does not match")
    try:
        _, version, header_length = _PREFIX.unpack_from(body)
        if version != FORMAT_VERSION:
            return {}, f"a release that writes format {version}"
        position = _PREFIX.size + header_length
        header = json.loads(body[_PREFIX.size : position])
        binaries = {}
        for digest, length in header["programs"]:
            binaries[digest] = body[position : position + length]
            position += length
        origin = f"dnnpy {header['dnnpy']} on {header['device']}, driver {header['driver']}"
        if position != len(body):
            raise ValueError("its lengths do not add up")
        return binaries if header["dnnpy"] == __version__ else {}, origin
    except (struct.error, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InvalidArguments(
            f"cache_blob is damaged: its header is malformed ({error})"
        ) from None

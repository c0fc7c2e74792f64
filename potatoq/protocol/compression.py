"""Kombu's compression, with a bound on what a small message may grow into."""

import sys
import zlib
from collections.abc import Callable
from io import BytesIO
from typing import Any

from kombu import compression as registry
from kombu.exceptions import DecodeError, EncodeError

from potatoq.exceptions import ImproperlyConfigured

MAX_DECOMPRESSED_BYTES = 128 * 2**20

_TOO_LARGE = (
    f"A compressed body may hold at most {MAX_DECOMPRESSED_BYTES >> 20} MiB. "
    "Store the data elsewhere and pass a reference to it."
)
# Modules whose `open` reads a stream a piece at a time.
_STREAMING_MODULES = {"bz2", "gzip", "lzma", "backports.zstd", "compression.zstd"}


def encoder_of(method: str) -> tuple[Callable[[bytes], bytes], str]:
    """Return the function for a method's name, and the header that announces it."""
    try:
        encoder, header = registry.get_encoder(method)
    except KeyError:
        raise ImproperlyConfigured(
            f"There is no compression named {method!r}. Use one of {', '.join(registry._aliases)}, "
            "install its library, or add it with kombu.compression.register()."
        ) from None
    return encoder, header


def compress(body: bytes, method: str) -> tuple[bytes, str]:
    encoder, header = encoder_of(method)
    if len(body) > MAX_DECOMPRESSED_BYTES:
        raise EncodeError(_TOO_LARGE)
    return encoder(body), header


def decompress(body: bytes, method: str) -> bytes:
    try:
        decoder = registry.get_decoder(method)
    except KeyError:
        raise DecodeError(f"Unknown compression {method!r}. Install or register it here too.") from None
    plain = _read_up_to(MAX_DECOMPRESSED_BYTES + 1, body, decoder)
    if len(plain) > MAX_DECOMPRESSED_BYTES:
        raise DecodeError(_TOO_LARGE)
    return plain


def _read_up_to(limit: int, body: bytes, decoder: Any) -> bytes:
    """Do what `decoder` does, but stop at the limit. An app's own decoder can only run to its end."""
    module = getattr(decoder, "__module__", None)
    plain: bytes
    if module == "zlib":
        stream = zlib.decompressobj()
        plain = stream.decompress(body, limit)
        if len(plain) < limit and not stream.eof:
            raise DecodeError("The compressed body is cut short.")
    elif module in _STREAMING_MODULES:
        plain = sys.modules[module].open(BytesIO(body), "rb").read(limit)
    elif module == registry.__name__:  # older Kombu wraps the zstandard package
        plain = registry.zstd.open(BytesIO(body), "rb").read(limit)
    elif module == "_brotli":
        plain = registry.brotli.Decompressor().process(body, output_buffer_limit=limit)
    else:
        plain = decoder(body)
    return plain

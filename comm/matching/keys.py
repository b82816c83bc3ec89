"""The keys by which the members' calls are matched."""

import hashlib


def digest(text: str) -> int:
    """Return a hash that is the same on every rank, and negative, so that it is no automatic number."""
    return ~(int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()) >> 1)

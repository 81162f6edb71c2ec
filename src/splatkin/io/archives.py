"""Recognition of archives and array files that are given in place of footage."""

import re
from pathlib import Path

from splatkin.errors import SplatkinError

_HEADER_BYTES = 262
_ARCHIVE_SIGNATURES = {
    "a ZIP archive": rb"PK(\x03\x04|\x05\x06|\x07\x08)",
    "a tar archive": rb".{257}ustar",
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "a gzip archive": rb"\x1f\x8b\x08",
    "a bzip2 archive": rb"BZh[1-9]1AY&SY",
    "an xz archive": rb"\xfd7zXZ\x00",
    "a Zstandard archive": rb"\x28\xb5\x2f\xfd",
}
_NPY_SIGNATURE = b"\x93NUMPY"


def check_not_archive(path: Path) -> None:
    """Raise `SplatkinError` with the name of the format if the file at `path` is an archive or holds NumPy arrays."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(_NPY_SIGNATURE) or (header.startswith(b"PK") and path.suffix.lower() == ".npz"):
        raise SplatkinError(
            f"{path} is a NumPy array file, not a video or an image. "
            "If it holds frames, save them as PNG files in a directory, and give that directory."
        )
    for description, signature in _ARCHIVE_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            raise SplatkinError(
                f"{path} is {description}. Extract it, and give the video, image or directory of frames that it holds."
            )

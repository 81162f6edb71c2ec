"""Writers of ICC profiles and HEIC files, from the specifications (ICC.1:2001-04 and ISO/IEC 23008-12)."""

import io
import itertools
import struct

import av
import numpy as np

# The columns are the XYZ values of the primaries, adapted to D50.
XYZ_FROM_SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
XYZ_FROM_P3 = np.array([[0.51512, 0.29198, 0.15710], [0.24120, 0.69225, 0.06657], [-0.00105, 0.04189, 0.78407]])
_D50 = (0.9642, 1, 0.8249)


def decode_srgb(signal):
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * np.abs(linear) ** (1 / 2.4) - 0.055)


def convert_srgb_to_p3(signal):
    """Return the Display P3 values (..., 3) of the sRGB `signal`, both from 0 to 1."""
    return encode_srgb(decode_srgb(signal) @ np.linalg.solve(XYZ_FROM_P3, XYZ_FROM_SRGB).T)


def make_rgb_profile(xyz_from_rgb, decode=decode_srgb):
    """Return a matrix profile. `decode` maps the signal to linear light."""
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), xyz_from_rgb.T, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + _pack_fixed_point(primary)
        tags[channel + b"TRC"] = _pack_curve(decode)
    return _pack_profile(b"mntrRGB XYZ ", tags)


def make_gray_profile(decode):
    return _pack_profile(b"mntrGRAYXYZ ", {b"kTRC": _pack_curve(decode)})


def make_cmyk_profile(lightness_from_inks):
    """Return a profile of neutral colors. `lightness_from_inks(c, m, y, k)` gives L* for inks that are each 0 or 1."""
    table = [(round(2.55 * lightness_from_inks(*inks)), 128, 128) for inks in itertools.product((0, 1), repeat=4)]
    identity = bytes(range(256))
    lut = b"mft1\0\0\0\0\4\3\2\0" + _pack_fixed_point(np.eye(3)) + 4 * identity + np.uint8(table).tobytes()
    return _pack_profile(b"scnrCMYKLab ", {b"A2B0": lut + 3 * identity})


def _pack_fixed_point(values):
    return np.round(65536 * np.asarray(values)).astype(">i4").tobytes()


def _pack_curve(decode):
    samples = np.round(65535 * decode(np.linspace(0, 1, 1024))).astype(">u2")
    return b"curv\0\0\0\0" + struct.pack(">I", len(samples)) + samples.tobytes()


def _pack_profile(class_and_color_spaces, tags):
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + _pack_fixed_point(_D50)}
    table = struct.pack(">I", len(tags))
    offset = 132 + 12 * len(tags)
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x02400000, class_and_color_spaces, b"acsp")
    return (header + _pack_fixed_point(_D50)).ljust(128, b"\0") + table + b"".join(tags.values())


def write_heic(path, image, icc_profile=None, cicp=(1, 13), quarter_turns=0, tile_size_px=64):
    """Write the uint8 RGB `image` as a grid of HEVC tiles, as an iPhone does, and return `path`.

    `cicp` (primaries, transfer) applies without an `icc_profile`. Viewers rotate by `quarter_turns` counterclockwise.
    """
    height, width = image.shape[:2]
    padded = np.pad(image, [(0, -height % tile_size_px), (0, -width % tile_size_px), (0, 0)], "edge")
    rows = np.split(padded, len(padded) // tile_size_px)
    tiles = [tile for row in rows for tile in np.split(row, row.shape[1] // tile_size_px, 1)]
    configuration, packets = _encode_hevc_tiles(tiles)
    grid = struct.pack(">4B2H", 0, 0, len(rows) - 1, len(tiles) // len(rows) - 1, width, height)
    color = b"prof" + icc_profile if icc_profile else b"nclx" + struct.pack(">3HB", *cicp, 6, 0x80)
    properties = [
        _pack_box(b"hvcC", configuration),
        _pack_box(b"ispe", struct.pack(">4xII", tile_size_px, tile_size_px)),
        _pack_box(b"ispe", struct.pack(">4xII", width, height)),
        _pack_box(b"colr", color),
        _pack_box(b"irot", bytes([quarter_turns])),
    ]
    # Each item is its type, content, and 1-based property indices with 0x80 for essential ones. Item 1 is the grid.
    items = [(b"grid", grid, [3, 4, 0x85]), *((b"hvc1", packet, [0x81, 2]) for packet in packets)]
    file_type = _pack_box(b"ftyp", b"heic\0\0\0\0mif1heic")
    offset = len(file_type) + 8
    locations = struct.pack(">4xHH", 0x4400, len(items))
    entries = struct.pack(">4xH", len(items))
    associations = struct.pack(">4xI", len(items))
    for item_id, (item_type, content, property_indices) in enumerate(items, 1):
        locations += struct.pack(">3H2I", item_id, 0, 1, offset, len(content))
        entries += _pack_box(b"infe", struct.pack(">B2xBHH4sx", 2, item_id > 1, item_id, 0, item_type))
        associations += struct.pack(">HB", item_id, len(property_indices)) + bytes(property_indices)
        offset += len(content)
    references = struct.pack(f">{len(tiles) + 2}H", 1, len(tiles), *range(2, len(tiles) + 2))
    metadata = [
        _pack_box(b"hdlr", bytes(8) + b"pict" + bytes(13)),
        _pack_box(b"pitm", struct.pack(">4xH", 1)),
        _pack_box(b"iloc", locations),
        _pack_box(b"iinf", entries),
        _pack_box(b"iref", bytes(4), _pack_box(b"dimg", references)),
        _pack_box(b"iprp", _pack_box(b"ipco", *properties), _pack_box(b"ipma", associations)),
    ]
    media = _pack_box(b"mdat", *(content for _, content, _ in items))
    path.write_bytes(file_type + media + _pack_box(b"meta", bytes(4), *metadata))
    return path


def _pack_box(box_type, *parts):
    content = b"".join(parts)
    return struct.pack(">I4s", 8 + len(content), box_type) + content


def _encode_hevc_tiles(tiles):
    """Return the decoder configuration and one lossless intra packet per tile, in full-range BT.601."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mp4") as container:
        parameters = "lossless=1:keyint=1:info=0:log-level=none:range=full:colormatrix=smpte170m"
        stream = container.add_stream("libx265", 1, options={"x265-params": parameters})
        stream.codec_context.height, stream.codec_context.width = tiles[0].shape[:2]
        stream.codec_context.pix_fmt = "yuvj420p"
        for tile in tiles:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(tile), format="rgb24")))
        container.mux(stream.encode())
    buffer.seek(0)
    with av.open(buffer) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
        return container.streams.video[0].codec_context.extradata, packets

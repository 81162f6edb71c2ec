"""Size limits on input files. Each is far above real use, and is checked before the memory is allocated."""

MAX_SIDE_PX = 16384  # Width or height of a frame or camera.
MAX_IMAGE_PIXELS = 150_000_000  # Below Pillow's decompression bomb limit.
MAX_VIDEO_PIXELS = 2**26  # Per frame: twice 8K.
MAX_FRAMES = 1_000_000  # Over four hours at 60 fps.

MAX_UNPACKED_BYTES = 2**30  # Total of the arrays read from one file. An SMPL-X model has 110 MB.
MAX_TEXT_BYTES = 2**29  # Fits the longest allowed motion as a BVH file.
MAX_CALIBRATION_BYTES = 2**22
MAX_GLTF_JSON_BYTES = 2**25
MAX_PICKLE_OPCODES = 2_000_000  # An array of any size takes about 20 opcodes.
# The memory that a pickle may allocate beyond twice its file size. Sparse matrices are converted to dense ones.
MAX_PICKLE_EXPANSION_BYTES = 2**26
MAX_JOINTS = 2000
MAX_MOTION_FRAMES = 250_000  # Frames of an imported or resampled motion.
MAX_JOINT_FRAMES = 20_000_000  # Frames times the posed joints of a rig: the matched joints and their ancestors.
MAX_SPLATS = 4_000_000
MAX_NODES = 2**15
MAX_GENERATOR_WIDTH = 4096  # Channel count, or output resolution in pixels.
# Absolute value in meters, radians, pixels or coefficients. The product of a few such values still fits in float32.
MAX_MAGNITUDE = 1e6
MAX_SPLAT_M = 100  # Scale of one splat.
MAX_MESH_SPAN_M = 3  # Longest side of the bounding box of an avatar that is converted to a mesh.


def check_limit(count: float, limit: int, unit: str) -> None:
    """Raise ValueError if `count` exceeds `limit` or is NaN. Call it inside `io.read.wrap_read_errors`.

    `unit` is the plural noun for the message, such as "frames".
    """
    if not count <= limit:
        raise ValueError(f"it has {min(count, 10**30):,.0f} {unit}, and the limit is {limit:,}")

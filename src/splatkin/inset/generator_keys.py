"""The key table of a generator's .safetensors file. The keys are those of NVIDIA's PyTorch state dict.

A layer's tensors are stored as LAYER.PARAMETER. Weights are unscaled: the equalized learning rate is applied on load.
"""

MEAN_LATENT_KEY = "mapping.w_avg"  # (D,). Optional: estimated by sampling if absent.
CONSTANT_INPUT_KEY = "synthesis.b4.const"  # (C, height, width)

# The layers of a synthesis block. The first block has no upsampling convolution.
UPSAMPLING_CONVOLUTION = "conv0"
CONVOLUTION = "conv1"
TO_RGB = "torgb"

# Parameters of every layer.
WEIGHT = "weight"  # (out, in) in the mapping network, (out, in, 3, 3) in a convolution, (3, in, 1, 1) in `TO_RGB`
BIAS = "bias"  # (out,)

# Parameters of every synthesis layer: the affine map from a latent to the layer's styles.
AFFINE = "affine"
AFFINE_WEIGHT = f"{AFFINE}.{WEIGHT}"  # (in, D)
AFFINE_BIAS = f"{AFFINE}.{BIAS}"  # (in,)

# Parameters of the two convolutions.
NOISE_STRENGTH = "noise_strength"  # ()
NOISE = "noise_const"  # (height, width). Optional: drawn from a fixed seed if absent.


def format_mapping_layer(layer_index: int) -> str:
    return f"mapping.fc{layer_index}"


def format_synthesis_layer(block_index: int, layer: str) -> str:
    """Return the key prefix of `layer`. A block is named after its resolution in a square generator: b4, b8, ..."""
    return f"synthesis.b{4 << block_index}.{layer}"

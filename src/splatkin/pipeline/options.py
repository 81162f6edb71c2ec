"""The options of every command, each declared once with its name, type, default and help text.

A command has one frozen dataclass here. `splatkin.cli` derives the command's flags from it, and
`signatures.expand_options` derives the signature and the `Args:` block of the public Python function:

    @expand_options(CreateOptions)
    def create(options: CreateOptions) -> Avatar:
        '''Create an avatar and return it.'''  # No `Args:` block: it is generated from the fields.
        capture = open_capture(Path(options.footage), options.split)

    create("turn.mp4", "me.avatar", quality="draft")  # Callers pass the fields, and mypy checks them.

The decorator adds one stack frame, so a `warnings.warn` that points at the caller needs `stacklevel=3`. A method uses
`expand_method_options`. The types of named choices are in `splatkin.option_types`.

An option that names a file to write has the type `OutputPath`. A file that any other option names is an input: while
the function runs, `splatkin.io.write` refuses to overwrite or delete it.

To add an option, add a field of the form `name: Annotated[TYPE, Help("...")] = DEFAULT`. Wrap a type that only Python
can pass in `PythonOnly`, quote it, and import it under `TYPE_CHECKING`, because `splatkin --help` imports this module
and must not import PyTorch or NumPy. The command line omits such a type, and omits a field that has no other type:

    quality: Annotated[Quality | PythonOnly["Settings"], Help("...")] = "standard"
    models: Annotated[PythonOnly["Models | None"], Help("...")] = None
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from splatkin.option_types import (
    Adaptation,
    CameraPreset,
    DeviceName,
    GeneratorKind,
    InsetPart,
    InsetShape,
    Net,
    PathLike,
    ProjectionKind,
    Quality,
    Regime,
    Split,
    Variant,
)
from splatkin.pipeline.signatures import Help, NameOrPath, NamesOrPaths, OutputPath, Paths, PythonOnly, SeedOrPath

if TYPE_CHECKING:
    from splatkin.avatar import Avatar
    from splatkin.inset import FaceInsetSettings, InsetGANSettings
    from splatkin.pipeline.models import Models
    from splatkin.track import Method, RefinementSettings
    from splatkin.train import Settings

_MOTION_HELP = (
    "walk, dance or punch; a motion file, such as .npz, .bvh or .glb; own, or an .avatar file, for that avatar's "
    "training motion; or a video, which is tracked."
)

BodyOption = Annotated[
    PathLike | None, Help("An SMPL-X or SMPL model file (.npz or .pkl) to use instead of the default body.")
]
DeviceOption = Annotated[DeviceName, Help("The compute device. auto selects CUDA if it works, otherwise the CPU.")]
JointMapOption = Annotated[
    PathLike | None,
    Help("A .json file that maps SMPL-X joint names to the motion's, for a skeleton that is not recognized."),
]
ModelsOption = Annotated[
    PythonOnly["Models | None"],
    Help("The detector, matting and regressor to use instead of `load_models()`. A job with them does not resume."),
]
StartOption = Annotated[float | None, Help("Use the footage from this time on, in seconds.")]
EndOption = Annotated[float | None, Help("Use the footage up to this time, in seconds.")]
MotionFpsOption = Annotated[float | None, Help("A constant frame rate, to replace the timing that the motion states.")]
MotionsOption = Annotated[NamesOrPaths, Help(f"{_MOTION_HELP} A web page or a .glb accepts several.")]
NetOption = Annotated[Net | None, Help("The LPIPS backbone. By default vgg.")]
PersonOption = Annotated[
    int | None, Help("The person's number, counted from the left starting at 1. By default the main person.")
]
PngOutputOption = Annotated[OutputPath | None, Help("The .png file to write.")]
QualityOption = Annotated[
    Quality | PythonOnly["Settings"],
    Help(
        "The training preset. Higher quality takes longer. paper is the published configuration, for comparison.",
        python="Also accepts a `splatkin.train.Settings`.",
    ),
]
SeedOption = Annotated[
    int | None,
    Help("The random seed for the training order. By default 0.", python="A `Settings` supplies its own default."),
]
SeedOrFileOption = Annotated[SeedOrPath, Help("A seed, the .safetensors file of an earlier result, or a photo.")]
SplitOption = Annotated[Split, Help("The split to use, for a dataset that has a standard one.")]
VariantOption = Annotated[
    Variant,
    Help(
        "standard is LPIPS as published. unscaled halves the input contrast, as most avatar papers do. "
        "uncalibrated sets the linear weights to 1."
    ),
]
WeightsOption = Annotated[
    PathLike | None, Help("An LPIPS weights file from `bapps train`, to use instead of the published weights.")
]


@dataclass(frozen=True)
class CreateAllOptions:
    """Create an avatar of every person who stays in view."""

    footage: Annotated[
        PathLike,
        Help(
            "A video, a directory of frames, a directory of synchronized videos with their calibration, or a dataset. "
            "A camera, masks and poses are estimated unless it includes them."
        ),
    ]
    output: Annotated[
        OutputPath | None, Help("The .avatar file to write. A preview image and a report are written next to it.")
    ] = None
    _: KW_ONLY
    quality: QualityOption = "standard"
    body: BodyOption = None
    split: SplitOption = "train"
    start: StartOption = None
    end: EndOption = None
    seed: SeedOption = None
    device: DeviceOption = "auto"
    models: ModelsOption = None


@dataclass(frozen=True, kw_only=True)
class CreateOptions(CreateAllOptions):
    """Create an avatar from footage of a person turning around."""

    person: PersonOption = None


@dataclass(frozen=True)
class BatchOptions:
    """Create an avatar from each video in a directory, locally or on a Ray cluster."""

    folder: Annotated[PathLike, Help("The directory of videos. Subdirectories are not searched.")]
    output: Annotated[
        OutputPath,
        Help("The output directory. A video with an avatar there is skipped, unless it or the options have changed."),
    ]
    _: KW_ONLY
    quality: QualityOption = "standard"
    body: BodyOption = None
    seed: SeedOption = None
    device: DeviceOption = "auto"
    cpus: Annotated[int | None, Help("CPU cores per video. As many videos run at once as the resources allow.")] = None
    gpus: Annotated[float | None, Help("The fraction of a GPU per video, if a GPU is used. By default 1.")] = None
    ray: Annotated[
        str | None,
        Help("The address of a Ray cluster to send the videos to, such as auto, HOST:6379 or ray://HOST:10001."),
    ] = None


@dataclass(frozen=True)
class TrackOptions:
    """Capture one person's motion from footage."""

    footage: Annotated[
        PathLike,
        Help(
            "A video, a directory of frames, or a directory of synchronized videos with their calibration. "
            "Poses that it includes are ignored."
        ),
    ]
    output: Annotated[OutputPath | None, Help("The .npz or .bvh file to write.")] = None
    _: KW_ONLY
    camera: Annotated[
        PathLike | None,
        Help("A cameras.npz file. Without one, the focal length is estimated, or in online tracking assumed."),
    ] = None
    person: PersonOption = None
    start: StartOption = None
    end: EndOption = None
    online: Annotated[
        bool, Help("Keep each frame's first estimate and skip the refinement: faster, less accurate, and no fingers.")
    ] = False
    adapt: Annotated[
        Adaptation | PythonOnly["Method"],
        Help("How the regressor adapts to the footage.", python="Also accepts a `splatkin.track.Method`."),
    ] = "boa"
    body: BodyOption = None
    overlay: Annotated[
        OutputPath | None, Help("An .mp4 or .gif file to write, showing the footage with the skeleton drawn on it.")
    ] = None
    refinement: Annotated[
        PythonOnly["RefinementSettings | None"], Help("Hyperparameters of the refinement, instead of the defaults.")
    ] = None
    models: ModelsOption = None


@dataclass(frozen=True)
class RenderOptions:
    """Render avatars on a turntable or performing a motion."""

    avatars: Annotated[Paths, Help("One or more .avatar files. Several avatars stand in a row.")]
    output: Annotated[OutputPath, Help("An .mp4, a .gif, a .png (one frame), or a directory (one PNG per frame).")]
    _: KW_ONLY
    motion: Annotated[NameOrPath | None, Help(_MOTION_HELP)] = None
    motion_fps: MotionFpsOption = None
    joint_map: JointMapOption = None
    view: Annotated[
        CameraPreset,
        Help(
            "auto uses the given camera or the camera that filmed the motion. "
            "Without either it is fixed, or follow if the avatars move far."
        ),
    ] = "auto"
    camera: Annotated[
        PathLike | None, Help("A cameras.npz file. With a view other than auto, only its intrinsics are used.")
    ] = None
    size: Annotated[str | None, Help("The image size in pixels, such as 1920x1080, or 720 for a square.")] = None
    downscale: Annotated[int, Help("Divide the image width and height by this factor.")] = 1
    background: Annotated[NameOrPath, Help("A CSS color, an image file, or transparent.")] = "white"
    fps: Annotated[
        float | None, Help("The output frame rate. By default the motion's, limited to 60 for video and 30 for GIF.")
    ] = None
    frame: Annotated[int | None, Help("The index of the frame that a .png shows. By default 0, the first.")] = None
    device: DeviceOption = "auto"


@dataclass(frozen=True)
class ViewOptions:
    """Play an avatar in your browser."""

    avatars: Annotated[Paths, Help("One or more .avatar files.")]
    _: KW_ONLY
    motion: MotionsOption = None
    motion_fps: MotionFpsOption = None
    joint_map: JointMapOption = None
    port: Annotated[int, Help("The port to listen on, at the loopback address. 0 selects any free port.")] = 0


@dataclass(frozen=True)
class ExportOptions:
    """Export an avatar as a web page or for another program."""

    avatars: Annotated[Paths, Help("The .avatar file. An .html output accepts several.")]
    output: Annotated[OutputPath, Help("An .html, .ply, .spz, .glb or .bvh file, or a directory (one PLY per frame).")]
    _: KW_ONLY
    motion: MotionsOption = None
    motion_fps: MotionFpsOption = None
    joint_map: JointMapOption = None
    fps: Annotated[float | None, Help("Resample the motions to this frame rate.")] = None
    frame: Annotated[
        int | None,
        Help(
            "The index of the frame that a .ply or .spz holds, from 0: in the given motion, or else in the avatar's "
            "training motion. With neither a frame nor a motion, it holds the rest pose."
        ),
    ] = None
    mesh: Annotated[bool, Help("Write a .glb as a textured mesh instead of splats.")] = False
    flat_colors: Annotated[bool, Help("Omit the view-dependent color, for a smaller file.")] = False
    ply_axes: Annotated[
        bool, Help("Write an .spz with y down, for programs such as SuperSplat that read it with the axes of a PLY.")
    ] = False


@dataclass(frozen=True)
class EvaluateOptions:
    """Score an avatar against footage: PSNR, SSIM and LPIPS of whole frames on white."""

    avatar: Annotated[PathLike, Help("The .avatar file.")]
    footage: Annotated[
        PathLike, Help("A video or a directory. A camera, masks and poses are estimated unless it includes them.")
    ]
    _: KW_ONLY
    downscale: Annotated[int, Help("Divide the image width and height by this factor before comparing.")] = 1
    fit_poses: Annotated[
        bool,
        Help("First fit each frame's joint rotations, root position and expression to it. The avatar is not changed."),
    ] = False
    renders: Annotated[OutputPath | None, Help("A directory for the rendered images, each named after its frame.")] = (
        None
    )
    save_motion: Annotated[
        OutputPath | None,
        Help("An .npz file for the poses and the camera, from which render produces the same images."),
    ] = None
    body: Annotated[
        PathLike | None,
        Help("The body model file that the avatar was created with, if any. Needed only if the footage has no poses."),
    ] = None
    person: PersonOption = None
    split: SplitOption = "test"
    net: Annotated[
        Net | None,
        Help("The LPIPS backbone. By default vgg, or no LPIPS and a warning if its weights are unavailable."),
    ] = None
    variant: VariantOption = "standard"
    device: DeviceOption = "auto"
    models: ModelsOption = None


@dataclass(frozen=True)
class CompareOptions:
    """Compute PSNR, SSIM and LPIPS between two images, directories of images, or videos."""

    a: Annotated[PathLike, Help("An image, a directory or a video.")]
    b: Annotated[PathLike, Help("The second input, with the same image count and image size.")]
    _: KW_ONLY
    net: NetOption = None
    variant: VariantOption = "standard"
    weights: WeightsOption = None
    heat_map: Annotated[
        OutputPath | None, Help("A .png file to write, showing the pair with the highest LPIPS next to its LPIPS map.")
    ] = None
    device: DeviceOption = "auto"


@dataclass(frozen=True)
class InsetFaceOptions:
    """Add the detail of close-up photos of the same person to an avatar's face."""

    avatar: Annotated[
        PathLike | PythonOnly["Avatar"],
        Help("The .avatar file, which is not modified.", python="Also accepts an `Avatar`."),
    ]
    photos: Annotated[Paths, Help("One or more photos, each with one face at least 150 pixels high, in any lighting.")]
    output: Annotated[OutputPath | None, Help("The .avatar file to write. A preview image is written next to it.")] = (
        None
    )
    _: KW_ONLY
    settings: Annotated[
        PythonOnly["FaceInsetSettings | None"],
        Help("The step counts and the target views. By default `splatkin.inset.FaceInsetSettings()`."),
    ] = None


@dataclass(frozen=True)
class InsetGanOptions:
    """The options that the InsetGAN tasks share."""

    generators: Annotated[
        PythonOnly[Mapping[GeneratorKind, PathLike] | None],
        Help("StyleGAN2 checkpoints by kind; hand is a left hand. A missing kind uses a small demonstration model."),
    ] = None
    _: KW_ONLY
    truncation: Annotated[float, Help("The truncation factor. Below 1, seeds give people closer to the mean.")] = 0.8
    region: Annotated[InsetShape, Help("Paste each part's whole box, or only the person's outline within it.")] = "box"
    device: DeviceOption = "auto"
    settings: Annotated[
        PythonOnly["InsetGANSettings | None"], Help("The step counts. By default `splatkin.inset.InsetGANSettings()`.")
    ] = None


@dataclass(frozen=True)
class InsetRefineOptions:
    """Replace parts of a generated body with the output of specialized generators."""

    body: SeedOrFileOption
    output: PngOutputOption = None
    parts: Annotated[Sequence[InsetPart], Help("The parts to replace.")] = ("face",)


@dataclass(frozen=True)
class InsetBodiesOptions:
    """Generate different bodies for one face."""

    face: SeedOrFileOption
    output: Annotated[OutputPath | None, Help("NAME.png writes NAME-1.png, NAME-2.png and so on.")] = None
    count: Annotated[int, Help("The number of bodies.")] = 4
    seed: Annotated[int, Help("The seed that initializes the first body. Each further body adds 1.")] = 0


@dataclass(frozen=True)
class InsetMontageOptions:
    """Put a given face on a given body."""

    face: SeedOrFileOption
    body: SeedOrFileOption
    output: PngOutputOption = None


@dataclass(frozen=True)
class InsetProjectOptions:
    """Find the generator output that is closest to a photo."""

    photo: Annotated[PathLike, Help("The photo to project.")]
    output: PngOutputOption = None
    into: Annotated[ProjectionKind, Help("The generator to project into.")] = "face"


@dataclass(frozen=True)
class BappsScoreOptions:
    """Measure how well LPIPS, L2 and SSIM agree with the judgments: 2AFC and JND scores."""

    directory: Annotated[PathLike, Help("The directory that contains 2afc/val, jnd/val or both.")]
    _: KW_ONLY
    net: NetOption = None
    variant: VariantOption = "standard"
    weights: WeightsOption = None
    device: DeviceOption = "auto"


@dataclass(frozen=True)
class BappsTrainOptions:
    """Train LPIPS weights on the judgments."""

    directory: Annotated[PathLike, Help("The directory that contains 2afc/train.")]
    output: Annotated[OutputPath, Help("The .safetensors file to write.")]
    _: KW_ONLY
    net: Annotated[Net, Help("The LPIPS backbone.")] = "vgg"
    regime: Annotated[
        Regime,
        Help(
            "lin trains only the linear weights. tune also trains the backbone. "
            "scratch also trains the backbone, from random weights."
        ),
    ] = "lin"
    epochs: Annotated[
        int, Help("The number of passes over the judgments. The learning rate decays to zero during the second half.")
    ] = 10
    rate: Annotated[float, Help("The learning rate of Adam.")] = 1e-4
    seed: Annotated[int, Help("The random seed for the order of the judgments, dropout and random weights.")] = 0
    device: DeviceOption = "auto"

"""The `inset face` command: sharpen an avatar's face with close-up photos."""

from pathlib import Path

import torch

from splatkin.avatar import Avatar
from splatkin.errors import SplatkinError
from splatkin.inset import FaceInsetSettings
from splatkin.inset.face import Head, UnusablePhotoError, align_photo, bake_close_ups, match_appearance
from splatkin.io.images import read_image
from splatkin.io.read import to_path_list
from splatkin.metrics.lpips import LPIPS
from splatkin.pipeline.avatar_files import check_avatar_output, save_with_preview
from splatkin.pipeline.models import load_models
from splatkin.pipeline.options import InsetFaceOptions
from splatkin.pipeline.signatures import expand_options


@expand_options(InsetFaceOptions)
def inset_face(options: InsetFaceOptions) -> Avatar:
    """Give an avatar's face the detail of close-up photos of the same person. The rest of the avatar is unchanged."""
    photo_paths = [Path(photo) for photo in to_path_list(options.photos)]
    if not photo_paths:
        raise SplatkinError("photos must not be empty. Give one or more close-ups of the face.")
    check_avatar_output(options.output, [])
    avatar = options.avatar.to("cpu") if isinstance(options.avatar, Avatar) else Avatar.load(options.avatar)
    head = Head.from_avatar(avatar)
    detector = load_models().detector
    metric = LPIPS()
    close_ups = []
    for path in photo_paths:
        try:
            close_up = align_photo(torch.from_numpy(read_image(path)), head, detector)
            close_ups.append(match_appearance(close_up, metric))
        except UnusablePhotoError as error:
            raise SplatkinError(f"{path} {error}") from error
    sharpened = bake_close_ups(avatar, head, close_ups, options.settings or FaceInsetSettings())
    if options.output is not None:
        save_with_preview(sharpened, Path(options.output))
    return sharpened

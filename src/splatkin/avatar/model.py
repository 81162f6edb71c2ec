"""Pose and render an avatar. This needs neither a neural network nor a body model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from splatkin.arrays import check_shapes
from splatkin.avatar.correctives import encode_time
from splatkin.avatar.data import AvatarData
from splatkin.avatar.file import load_avatar, save_avatar
from splatkin.avatar.ground_contact import place_on_ground
from splatkin.body import Pose
from splatkin.body.mean_skeleton import MEAN_SKELETON
from splatkin.body.skeleton import rotvec_to_rotmat, transform_poses
from splatkin.camera import Camera
from splatkin.compute.devices import CPU, to_device
from splatkin.errors import SplatkinError
from splatkin.motion import Motion
from splatkin.motion.ground import estimate_ground_from_world
from splatkin.option_types import PathLike
from splatkin.splat import Rendering, Shading, SkinWeights, Splats, draw, shade
from splatkin.splat.model import transform_points, transform_vectors

WHITE = (1.0, 1.0, 1.0)


@dataclass(frozen=True, eq=False)
class PosedSplats:
    """Splats with the joint transforms of one pose. The rasterizer applies the skinning, so posing is almost free."""

    splats: Splats  # In the rest pose.
    skin: SkinWeights
    world_from_rest: Tensor  # (J, 4, 4)
    shading: Shading | None = None

    @property
    def means(self) -> Tensor:
        """The splat centers (N, 3) in world coordinates."""
        return transform_points(self.skin.blend_transforms(self.world_from_rest), self.splats.means)

    def transform_to_camera(self, camera: Camera, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the splat centers and the rest-pose `normals`, (N, 3) each, in the frame of `camera`.

        Gradients reach the centers and the normals, but not the pose, the skin weights or the camera.
        """
        with torch.no_grad():
            transforms = self.skin.blend_transforms((camera.camera_from_world @ self.world_from_rest)[:, :3])
        return transform_points(transforms, self.splats.means), transform_vectors(transforms, normals)

    def apply_shading(self, camera: Camera) -> "PosedSplats":
        """Return these splats with their shading, as seen from `camera`, baked into the colors."""
        if self.shading is None:
            return self
        camera_from_rest = camera.camera_from_world.to(self.world_from_rest) @ self.world_from_rest
        colors = shade(self.splats, self.skin, self.shading, camera_from_rest)
        return PosedSplats(replace(self.splats, colors=colors), self.skin, self.world_from_rest)

    def render(self, camera: Camera, background: Tensor | Sequence[float] = WHITE) -> Rendering:
        """Render from `camera` over the color `background`."""
        # Anti-aliased, as in training, so that the silhouette does not shift with the resolution.
        return draw(
            self.apply_shading(camera).splats,
            camera,
            skin=self.skin,
            world_from_rest=self.world_from_rest,
            background=background,
            antialias=True,
        )


@dataclass(frozen=True, eq=False)
class Avatar(AvatarData):
    """An animatable person. Lengths are in meters, and the rest pose is a T pose with y up, facing +z."""

    @staticmethod
    def load(path: PathLike) -> "Avatar":
        """Read the .avatar file at `path`."""
        return load_avatar(Path(path), Avatar)

    def save(self, path: PathLike) -> None:
        """Write a .avatar file to `path` atomically. Values are quantized."""
        save_avatar(self.to("cpu"), Path(path))

    def to(self, device: torch.device | str) -> "Avatar":
        """Return a copy, including its motion, that is posed and rendered on `device`."""
        return to_device(self, torch.device(device))

    def pose(self, pose: Pose | None = None, moment: float | None = None) -> PosedSplats:
        """Return the splats in `pose`, such as `motion[frame]`, or in the rest pose.

        `moment`, from 0 to 1, adds the time-varying shading of that point in the training capture.
        """
        device = self.shape.device
        pose = self.skeleton.make_rest_pose() if pose is None else to_device(pose, device)
        check_shapes(pelvis=(pose.pelvis, "3"))
        world_from_rest = self.skeleton.compute_world_from_rest(pose)
        means = apply_expression(self.splats.means, self.expression_basis, pose.expression)
        shading = self.shading
        if self.correctives:
            time_code = None if moment is None else encode_time(torch.tensor(float(moment), device=device))
            occlusion = self.correctives.nodes.compute_occlusion(world_from_rest)
            node_offsets, node_gains = self.correctives.evaluate_nodes(pose.rotations, occlusion, time_code)
            means = means + self.correctives.to_splats(node_offsets)
            if shading:
                shading = replace(shading, gains=self.correctives.to_splats(node_gains[:, None])[:, 0])
        return PosedSplats(replace(self.splats, means=means), self.skin, world_from_rest, shading)

    def get_canonical_splats(self) -> PosedSplats:
        """Return the rest pose without correctives, for programs that apply only skinning."""
        return replace(self, correctives=None).pose()

    def render(
        self, camera: Camera, pose: Pose | None = None, background: Tensor | Sequence[float] = WHITE
    ) -> Rendering:
        """Render the avatar in `pose`, or in the rest pose, from `camera` over the color `background`."""
        return self.pose(pose).render(camera, background)

    def adopt(self, motion: Motion) -> Motion:
        """Retarget `motion` to this avatar.

        If `motion.grounded`, it is also scaled to the avatar's leg length and placed on the plane y = 0.
        """
        poses = to_device(motion.poses, self.shape.device)
        if motion.body != self.body:
            poses = replace(poses, expression=None)  # Expression coefficients are specific to `motion.body`.
        if self.expression_basis is not None and poses.expression is not None:
            motion_expression_count = poses.expression.shape[1]
            avatar_expression_count = self.expression_basis.shape[2]
            if motion_expression_count != avatar_expression_count:
                raise SplatkinError(
                    f"The motion has {motion_expression_count} expressions, and the avatar {avatar_expression_count}, "
                    f"though both use the body model {self.body}. One of the two files is corrupt: create it again."
                )
        if self.retarget and self.retarget.source == motion.body:
            poses = self.retarget.apply(poses)
        if motion.grounded:
            source_skeleton = motion.skeleton or MEAN_SKELETON
            cpu_arguments = to_device((poses, source_skeleton, self.skeleton, self.splats, self.skin), CPU)
            poses = to_device(place_on_ground(*cpu_arguments), self.shape.device)
        return replace(motion, poses=poses, body=self.body, skeleton=self.skeleton)

    def staged(self, motion: Motion, beside: Motion | None = None) -> Motion:
        """Retarget `motion` like `adopt`, but always onto the ground plane.

        A motion in a camera's world is leveled, with the camera toward +z. The ground is estimated from `beside` if it
        is given, so people from one capture keep their relative positions when all pass the same `beside`.
        """
        if motion.grounded:
            return self.adopt(motion)
        retargeted, reference = to_device((self.adopt(motion), beside or motion), CPU)
        if reference.camera:
            forward = -reference.camera.camera_from_world[2, :3]
        else:
            forward = rotvec_to_rotmat(reference[0].rotations[0])[:, 2]
        reference_skeleton = reference.skeleton or retargeted.skeleton or MEAN_SKELETON
        ground_from_world = estimate_ground_from_world(reference.poses, reference_skeleton, forward)
        poses = transform_poses(retargeted.poses, ground_from_world)
        source_skeleton = motion.skeleton or self.skeleton
        return self.adopt(replace(retargeted, poses=poses, skeleton=source_skeleton, camera=None, grounded=True))

    def is_training_motion(self, motion: Motion) -> bool:
        """Return whether `motion` has the joint rotations of the capture that this avatar was trained on."""
        return self.motion.poses.rotations.cpu().equal(motion.poses.rotations.cpu())


def apply_expression(means: Tensor, basis: Tensor | None, expression: Tensor | None) -> Tensor:
    """Displace the first K of `means` (N, 3) by `basis` (K, 3, E) times `expression` (E,), if both are given."""
    if basis is None or expression is None:
        return means
    check_shapes(basis=(basis, "N 3 E"), expression=(expression, "E"))
    return means + pad(basis @ expression, (0, 0, 0, len(means) - len(basis)))


def concatenate_posed(people: Sequence[PosedSplats], camera: Camera) -> PosedSplats:
    """Shade `people` for `camera` and merge them, so that one depth sort resolves their mutual occlusion."""
    people = [person.apply_shading(camera) for person in people]
    if len(people) == 1:
        return people[0]
    joints = []
    joint_offset = 0
    for person in people:
        joints.append(person.skin.joints + joint_offset)
        joint_offset += len(person.world_from_rest)
    splats = Splats.concatenate(person.splats for person in people)
    skin = SkinWeights(torch.cat(joints), torch.cat([person.skin.weights for person in people]))
    return PosedSplats(splats, skin, torch.cat([person.world_from_rest for person in people]))

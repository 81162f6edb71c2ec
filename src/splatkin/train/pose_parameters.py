"""Trainable, preconditioned corrections to the poses of a set of frames."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim.adam import adam

from splatkin.body import JOINT_NAMES, Pose, Skeleton, SkinnedPoints
from splatkin.body.skeleton import get_part_name
from splatkin.camera import Camera
from splatkin.compute.devices import get_device_constant
from splatkin.splat import SkinWeights

# The relative step size of each joint's rotation, in directions that the image does not constrain.
_PART_STEP_SCALES = {
    "pelvis": 0.7,
    "hip": 0.7,
    "knee": 1.2,
    "spine": 0.7,
    "collar": 1.0,
    "shoulder": 1.2,
    "elbow": 2.0,
    "neck": 2.0,
    "head": 3.0,
    "jaw": 0.5,
    "eye": 0.0,
}
_DEFAULT_STEP_SCALE = 5.0
_TRANSLATION_STEP_SCALE_M = 0.6
_JOINT_STEP_SCALES = [
    _PART_STEP_SCALES.get(get_part_name(name).rstrip("123"), _DEFAULT_STEP_SCALE) for name in JOINT_NAMES
]
# One value for each coordinate of a flattened pose: the rotation vectors, then the pelvis position.
_STEP_SCALES = torch.tensor([*_JOINT_STEP_SCALES, _TRANSLATION_STEP_SCALE_M]).repeat_interleave(3)
_POSE_SIZE = len(_STEP_SCALES)

_CAMERA_AXIS_WEIGHTS = torch.tensor([1, 1, 0.12])  # The effect on the image of motion along each camera axis.
_PROXY_POINT_COUNT = 600
_FINITE_DIFFERENCE_STEP = 1e-3
_DAMPING_M = 0.02
_ADAM_BETA2 = 0.95
_ADAM_EPSILON = 1e-5
_EXPRESSION_LEARNING_RATE_SCALE = 3.0
_EXPRESSION_WEIGHT_DECAY = 1e-4


def sample_proxy_points(means: Tensor, skin: SkinWeights) -> SkinnedPoints:
    """Return a strided subset of the splat centers `means`, which approximates the motion of all splats."""
    subset = slice(None, None, max(len(means) // _PROXY_POINT_COUNT, 1))
    weights = SkinWeights(skin.joints[subset], skin.weights[subset]).to_dense(len(JOINT_NAMES))
    return SkinnedPoints(means[subset], means[subset, :, None], weights)


class PoseParameters:
    """The corrections to P poses, as the rows of the tensor `deltas`, with a row-wise Adam optimizer.

    A row holds the preconditioned change of the rotations and the pelvis, followed by the change of the expression.
    `step` updates one row, and each row has its own step count, so a pose's moments do not decay while other frames
    are trained.
    """

    def __init__(
        self,
        initial_poses: Pose,
        cameras: Sequence[Camera],
        skeleton: Skeleton,
        proxy_points: SkinnedPoints,
        *,
        expression_count: int,
        momentum: float,
        weight_decay: float,
    ) -> None:
        """`initial_poses` (P,) and `cameras` correspond. With an `expression_count` of 0, poses have no expression.

        `weight_decay` holds an occluded limb at its initial pose, which its few pixels do not constrain.
        """
        pose_count = len(cameras)
        self._initial_values = torch.cat([initial_poses.rotations, initial_poses.pelvis[:, None]], 1).flatten(1)
        if initial_poses.expression is None:
            self._initial_expressions = self._initial_values.new_zeros(pose_count, expression_count)
        else:
            self._initial_expressions = initial_poses.expression
        self._preconditioners = self._initial_values.new_empty(pose_count, _POSE_SIZE, _POSE_SIZE)
        for index, camera in enumerate(cameras):
            self._preconditioners[index] = _compute_preconditioner(initial_poses[index], skeleton, proxy_points, camera)

        self._expression_count = expression_count
        self._momentum = momentum
        # The columns, learning rate scale and weight decay of each parameter group.
        self._groups = [(slice(None, _POSE_SIZE), 1.0, weight_decay)]
        if expression_count:
            self._groups.append((slice(_POSE_SIZE, None), _EXPRESSION_LEARNING_RATE_SCALE, _EXPRESSION_WEIGHT_DECAY))
        self.deltas = self._initial_values.new_zeros(pose_count, _POSE_SIZE + expression_count, requires_grad=True)
        self._first_moments = torch.zeros_like(self.deltas)
        self._second_moments = torch.zeros_like(self.deltas)
        self._step_counts = self.deltas.new_zeros(pose_count, len(self._groups), dtype=torch.float32)

    def compute_pose(self, index: int) -> Pose:
        """Return the corrected pose of row `index`, differentiable with respect to `deltas`."""
        # The copy is aligned, unlike most rows, and the rounding of a BLAS product can depend on alignment.
        row = self.deltas[index].clone()
        pose_delta, expression_delta = row.split([_POSE_SIZE, self._expression_count])
        values = torch.addmv(self._initial_values[index], self._preconditioners[index], pose_delta).view(-1, 3)
        expression = self._initial_expressions[index] + expression_delta if self._expression_count else None
        return Pose(values[:-1], values[-1], expression)

    @torch.no_grad()
    def step(self, index: int, learning_rate: float) -> None:
        """Take one Adam step on row `index`, and clear the gradient."""
        assert self.deltas.grad is not None
        for group_index, (columns, learning_rate_scale, weight_decay) in enumerate(self._groups):
            adam(
                params=[self.deltas[index, columns]],
                grads=[self.deltas.grad[index, columns]],
                exp_avgs=[self._first_moments[index, columns]],
                exp_avg_sqs=[self._second_moments[index, columns]],
                max_exp_avg_sqs=[],
                state_steps=[self._step_counts[index, group_index]],
                lr=learning_rate * learning_rate_scale,
                beta1=self._momentum,
                beta2=_ADAM_BETA2,
                eps=_ADAM_EPSILON,
                weight_decay=weight_decay,
                amsgrad=False,
                maximize=False,
                fused=True,
            )
        self.deltas.grad = None

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that `step` modifies, for checkpoints."""
        return [self.deltas, self._first_moments, self._second_moments, self._step_counts]


@torch.no_grad()
def _compute_preconditioner(pose: Pose, skeleton: Skeleton, proxy_points: SkinnedPoints, camera: Camera) -> Tensor:
    """Return the matrix that maps whitened steps to changes of the flattened `pose`.

    Whitened steps move `proxy_points` independently and equally far in the image of `camera`: the matrix is the inverse
    square root of the damped Gauss-Newton matrix. Moving only a knee needs coordinated rotations of the hip, the knee
    and the ankle, which Adam on individual angles finds several times more slowly.
    """
    device = pose.pelvis.device
    step_scales = get_device_constant(_STEP_SCALES, device)
    # Row 0 is the unperturbed pose, and row k + 1 perturbs coordinate k.
    perturbations = pad(torch.diag(_FINITE_DIFFERENCE_STEP * step_scales), (0, 0, 1, 0)).unflatten(1, (-1, 3))
    perturbed_poses = Pose(pose.rotations + perturbations[:, :-1], pose.pelvis + perturbations[:, -1])
    points = proxy_points.apply_skinning(proxy_points.template, skeleton.compute_world_from_rest(perturbed_poses))
    weighted_axes = camera.camera_from_world[:3, :3].T * get_device_constant(_CAMERA_AXIS_WEIGHTS, device)
    jacobian = ((points[1:] - points[0]) @ weighted_axes).flatten(1) / (_FINITE_DIFFERENCE_STEP * _DAMPING_M)
    # In float32, joints that move no point can make LAPACK return NaN.
    gram = (jacobian @ jacobian.T).double() / len(proxy_points.template)
    eigenvalues, eigenvectors = torch.linalg.eigh(gram + torch.eye(len(gram), device=device))
    return step_scales[:, None] * ((eigenvectors * eigenvalues.rsqrt()) @ eigenvectors.T).float()

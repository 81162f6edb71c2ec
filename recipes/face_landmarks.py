"""Map MediaPipe's face landmarks to Anny's vertices, by running the detector on a render of Anny's head."""

import json
from pathlib import Path

import numpy as np
import torch
import tyro

from splatkin import Camera, rasterize
from splatkin.body import JOINT, Region, load_default_body
from splatkin.body.model import compute_vertex_normals
from splatkin.perception.backends.mediapipe import MediaPipeDetector, RotatedBox

# Face mesh indices that stay fixed on the skin as the head rotates, so none on the face contour except the chin.
BROWS = (70, 105, 107, 336, 334, 300)
EYES = (33, 159, 133, 145, 362, 386, 263, 374)
NOSE = (168, 197, 4, 2, 98, 327)
MOUTH = (61, 0, 291, 17, 199)

IMAGE_SIZE_PX = 384
FOCAL_LENGTH_PX = 4.5 * IMAGE_SIZE_PX
CAMERA_DISTANCE_M = 1.5
SKIN_COLOR = (0.9, 0.7, 0.6)
LIGHT_DIRECTION = (0, 0.5, 0.86)
IRIS_RADIUS_M = 0.006
SPLATS_PER_TRIANGLE = 150
SPLAT_SCALE_M = 5e-4


def main(output: Path = Path("src/splatkin/body/face_landmarks.json")) -> None:
    """Write pairs of (face mesh index, vertex index) to `output`."""
    body = load_default_body()
    vertices = body.vertices.template
    left_eye = body.joint_template[JOINT["left_eye"]]
    camera_from_world = torch.tensor(
        [[1, 0, 0, 0], [0, -1, 0, left_eye[1] - 0.02], [0, 0, -1, CAMERA_DISTANCE_M], [0, 0, 0, 1]]
    )
    intrinsic = Camera.from_focal_length(FOCAL_LENGTH_PX, IMAGE_SIZE_PX, IMAGE_SIZE_PX).intrinsic
    camera = Camera(intrinsic, camera_from_world, IMAGE_SIZE_PX, IMAGE_SIZE_PX)

    normals = compute_vertex_normals(vertices, body.triangles)
    shading = 0.2 + 0.8 * (normals @ torch.tensor(LIGHT_DIRECTION)).clamp_min(0)
    vertex_colors = torch.tensor(SKIN_COLOR) * shading[:, None]
    is_eyeball = body.vertices.weights[:, [JOINT["left_eye"], JOINT["right_eye"]]].sum(1) > 0.9
    is_iris = (torch.stack([vertices[:, 0].abs(), vertices[:, 1]], 1) - left_eye[:2]).norm(dim=1) < IRIS_RADIUS_M
    vertex_colors[is_eyeball] = torch.where(is_iris[is_eyeball, None], 0.1, 0.9)

    # Approximate the triangles by dense, small splats. Channels 3 to 5 of the render hold the surface position.
    is_head = (body.regions == Region.FACE) | (body.regions == Region.HEAD)
    triangles = body.triangles[is_head].repeat(SPLATS_PER_TRIANGLE, 1)
    torch.manual_seed(0)
    barycentrics = torch.distributions.Dirichlet(torch.ones(3)).sample((len(triangles),))[:, :, None]
    means = (barycentrics * vertices[triangles]).sum(1)
    colors = (barycentrics * vertex_colors[triangles]).sum(1)
    quats_wxyz = torch.ones(len(means), 4)
    scales = torch.full((len(means), 3), SPLAT_SCALE_M)
    opacities = torch.ones(len(means))
    rendered = rasterize(means, quats_wxyz, scales, opacities, torch.cat([colors, means], 1), camera).color

    image = (255 * rendered[:, :, :3]).byte().numpy()
    face_box = RotatedBox(np.full(2, IMAGE_SIZE_PX / 2), np.array([0, -0.45 * IMAGE_SIZE_PX]))
    keypoints_px = MediaPipeDetector().detect_face(image, face_box)
    if keypoints_px is None:
        raise SystemExit("The detector found no face in the render.")
    indices = [*BROWS, *EYES, *NOSE, *MOUTH]
    columns, rows = keypoints_px[indices].astype(int).T
    distances = torch.cdist(rendered[rows, columns, 3:], vertices).masked_fill(is_eyeball, torch.inf)
    output.write_text(json.dumps(list(zip(indices, distances.argmin(1).tolist(), strict=True))) + "\n")


if __name__ == "__main__":
    tyro.cli(main)

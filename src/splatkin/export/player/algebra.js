// Linear algebra. A transform is a row-major 3x4 matrix [rotation | translation]. Quaternions are xyzw.

function multiplyTransforms(a, b) {
  const product = new Float32Array(12);
  for (let row = 0; row < 12; row += 4) {
    for (let column = 0; column < 4; column++) {
      product[row + column] = a[row] * b[column] + a[row + 1] * b[4 + column] + a[row + 2] * b[8 + column];
    }
    product[row + 3] += a[row + 3];
  }
  return product;
}

function transformHomogeneous(transform, [x, y, z], w) {
  return [0, 4, 8].map(
    (row) => transform[row] * x + transform[row + 1] * y + transform[row + 2] * z + w * transform[row + 3],
  );
}

const transformPoint = (transform, point) => transformHomogeneous(transform, point, 1);
const transformVector = (transform, vector) => transformHomogeneous(transform, vector, 0);

// Returns the transform that rotates by a unit quaternion and maps the point `source` to `target`.
function makePivotTransform([x, y, z, w], source, target) {
  const transform = Float32Array.of(
    1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w), 0,
    2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w), 0,
    2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y), 0,
  );
  const rotatedSource = transformPoint(transform, source);
  for (let axis = 0; axis < 3; axis++) transform[4 * axis + 3] = target[axis] - rotatedSource[axis];
  return transform;
}

function normalizeVector(vector) {
  const length = Math.hypot(...vector) || 1;
  return vector.map((value) => value / length);
}

function quatToRotvec([x, y, z, w]) {
  const sinHalfAngle = Math.hypot(x, y, z);
  const scale = (w < 0 ? -2 : 2) * Math.atan2(sinHalfAngle, Math.abs(w)) / (sinHalfAngle || 1);
  return [x * scale, y * scale, z * scale];
}

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
const getRow = (values, index, width) => values.subarray(index * width, (index + 1) * width);

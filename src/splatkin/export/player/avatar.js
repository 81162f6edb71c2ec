// Forward kinematics, correctives and expressions, applied before skinning on the GPU. Mirrors avatar/correctives.py.
// The tensor names are the keys of the .avatar file.

const MEAN_QUANTIZATION_STEP_M = 2 ** -13;
const OCCLUDER_COUNT = 128; // The first nodes act as occluding discs.
const EXTRAPOLATION_FADE_RAD = 0.6; // Pose correctives fade out over this angle beyond the training range.
const TIME_FREQUENCIES = [1, 2, 4, 8];

class Avatar {
  // `meansAndGains` receives four values per splat: its mean before skinning, and its color gain.
  constructor(tensors, meansAndGains) {
    this.tensors = tensors;
    this.meansAndGains = meansAndGains;
    this.splatCount = tensors.opacities.length;
    this.restJoints = Array.from(tensors.parents, (_, joint) => getRow(tensors.rest_joints, joint, 3));
    const maxY = tensors.means.reduce((max, value, index) => (index % 3 === 1 ? Math.max(max, value) : max), 0);
    this.heightM = maxY * MEAN_QUANTIZATION_STEP_M;
  }

  // Updates `worldFromRest`, `joints` and `meansAndGains`. Time correctives apply only if `isReplay`.
  setPose(clip, frame, isReplay) {
    const sampleTrack = (name) => {
      const values = this.tensors[`clips.${clip.index}.${name}`];
      return values && interpolateFrames(values, clip, frame);
    };
    const packedQuats = sampleTrack("quats");
    const quats = this.restJoints.map((_, joint) => normalizeVector(getRow(packedQuats, joint, 4)));
    this.updateSkeleton(quats, sampleTrack("pelvis"));

    const normalizedTime = isReplay ? frame / Math.max(clip.frameCount - 1, 1) : null;
    const hasCorrectives = "nodes.followed" in this.tensors;
    this.updateSplats(hasCorrectives ? this.evaluateNodes(quats.flatMap(quatToRotvec), normalizedTime) : null);

    const expression = sampleTrack("expression");
    if (expression && this.tensors["expressions.moving"]) this.applyExpression(expression);
  }

  updateSkeleton(quats, pelvis) {
    this.worldFromRest = [];
    this.tensors.parents.forEach((parent, joint) => {
      const restJoint = this.restJoints[joint];
      const local = makePivotTransform(quats[joint], restJoint, joint ? restJoint : pelvis);
      this.worldFromRest.push(joint ? multiplyTransforms(this.worldFromRest[parent], local) : local);
    });
    this.joints = this.restJoints.map((restJoint, joint) => transformPoint(this.worldFromRest[joint], restJoint));
  }

  // Interpolates `nodeValues` from four nodes to each splat. With null, the offsets are 0 and the gains are 1.
  updateSplats(nodeValues) {
    const { meansAndGains, splatCount } = this;
    const { means, "nodes.followed": nodeIndices, "nodes.followed_weights": nodeWeights } = this.tensors;
    const initialGain = nodeValues ? 0 : 1;
    for (let splat = 0; splat < splatCount; splat++) {
      for (let channel = 0; channel < 4; channel++) {
        let value = channel < 3 ? means[3 * splat + channel] * MEAN_QUANTIZATION_STEP_M : initialGain;
        for (let slot = 4 * splat; nodeValues && slot < 4 * splat + 4; slot++) {
          value += nodeValues[4 * nodeIndices[slot] + channel] * nodeWeights[slot] / 255;
        }
        meansAndGains[4 * splat + channel] = value;
      }
    }
  }

  // The expression basis is sparse: `mask` has a bit per splat and coefficient, and `offsets` has a row per set bit.
  applyExpression(coefficients) {
    const { "expressions.moving": mask, "expressions.offsets": offsets, "expressions.steps_m": stepsM } = this.tensors;
    const bytesPerSplat = Math.ceil(stepsM.length / 8);
    let offsetIndex = 0;
    for (let byte = 0; byte < mask.length; byte++) {
      for (let bit = 0; mask[byte] && bit < 8; bit++) {
        if (!(mask[byte] & (128 >> bit))) continue;
        const splat = Math.floor(byte / bytesPerSplat);
        const index = 8 * (byte % bytesPerSplat) + bit;
        for (let axis = 0; axis < 3; axis++) {
          this.meansAndGains[4 * splat + axis] += offsets[offsetIndex++] * stepsM[index] * coefficients[index];
        }
      }
    }
  }

  // Standardizes the flat joint `rotvecs`, and fades out each joint that is outside its training range.
  computePoseFeatures(rotvecs) {
    const statistics = this.tensors["nodes.angles"];
    const [min, mean, max, std] = [0, 1, 2, 3].map((row) => getRow(statistics, row, rotvecs.length));
    const clamped = rotvecs.map((angle, index) => clamp(angle, min[index], max[index]));
    return clamped.map((angle, index) => {
      const start = index - (index % 3);
      const excessRad = Math.hypot(...[0, 1, 2].map((axis) => rotvecs[start + axis] - clamped[start + axis]));
      return ((angle - mean[index]) / std[index]) * Math.exp(-((excessRad / EXTRAPOLATION_FADE_RAD) ** 2));
    });
  }

  // Returns four values per node: an offset and a gain. `normalizedTime` is from 0 to 1, or null.
  evaluateNodes(rotvecs, normalizedTime) {
    const {
      "nodes.drivers": driverJoints,
      "nodes.by_pose": poseBasis,
      "nodes.by_time": timeBasis,
      "nodes.usual_occlusion": meanOcclusion,
      "nodes.occlusion_strength": [occlusionStrength],
    } = this.tensors;
    const poseFeatures = this.computePoseFeatures(rotvecs);
    const timeFeatures = normalizedTime === null ? [] : encodeTime(normalizedTime);
    const occlusion = this.computeOcclusion();
    const nodeCount = meanOcclusion.length;
    const driversPerNode = driverJoints.length / nodeCount;
    const values = new Float32Array(4 * nodeCount);
    let basisIndex = 0;
    for (let node = 0; node < nodeCount; node++) {
      for (let index = 4 * node; index < 4 * node + 4; index++) {
        for (let driver = node * driversPerNode; driver < (node + 1) * driversPerNode; driver++) {
          for (let axis = 0; axis < 3; axis++) {
            values[index] += poseBasis[basisIndex++] * poseFeatures[3 * driverJoints[driver] + axis];
          }
        }
      }
      const timeStart = node * timeFeatures.length;
      const timeTerm = timeFeatures.reduce((sum, feature, column) => sum + feature * timeBasis[timeStart + column], 0);
      const occlusionTerm = occlusionStrength * (occlusion[node] - meanOcclusion[node]);
      values[4 * node + 3] = Math.exp(values[4 * node + 3] + timeTerm - occlusionTerm);
    }
    return values;
  }

  // Returns six values per node: its posed position and its posed unit normal.
  poseNodes() {
    const {
      "nodes.positions": positions,
      "nodes.normals": normals,
      "nodes.joints": joints,
      "nodes.weights": weights,
    } = this.tensors;
    const nodeCount = positions.length / 3;
    const posed = new Float32Array(6 * nodeCount);
    const transform = new Float32Array(12);
    for (let node = 0; node < nodeCount; node++) {
      transform.fill(0);
      for (let slot = 4 * node; slot < 4 * node + 4; slot++) {
        const jointTransform = this.worldFromRest[joints[slot]];
        for (let entry = 0; entry < 12; entry++) transform[entry] += jointTransform[entry] * weights[slot] / 255;
      }
      posed.set(transformPoint(transform, getRow(positions, node, 3)), 6 * node);
      posed.set(normalizeVector(transformVector(transform, getRow(normals, node, 3))), 6 * node + 3);
    }
    return posed;
  }

  // Returns each node's ambient occlusion: the fraction of its hemisphere that the body covers.
  computeOcclusion() {
    const posed = this.poseNodes();
    const nodeCount = posed.length / 6;
    const discCount = Math.min(OCCLUDER_COUNT, nodeCount);
    const squaredDiscRadius = this.tensors["nodes.disc_m2"][0] / Math.PI;
    return new Float32Array(nodeCount).map((_, nodeIndex) => {
      const node = 6 * nodeIndex;
      let sum = 0;
      for (let disc = 0; disc < 6 * discCount; disc += 6) {
        const x = posed[disc] - posed[node];
        const y = posed[disc + 1] - posed[node + 1];
        const z = posed[disc + 2] - posed[node + 2];
        const heightAboveNode = x * posed[node + 3] + y * posed[node + 4] + z * posed[node + 5];
        const heightAboveDisc = -(x * posed[disc + 3] + y * posed[disc + 4] + z * posed[disc + 5]);
        if (heightAboveNode > 0 && heightAboveDisc > 0) {
          sum += heightAboveNode * heightAboveDisc / (x * x + y * y + z * z + squaredDiscRadius) ** 2;
        }
      }
      return Math.min(squaredDiscRadius * sum, 1);
    });
  }
}

// Returns the positional encoding of `normalizedTime`. Each term has zero mean over the range from 0 to 1.
function encodeTime(normalizedTime) {
  const phases = TIME_FREQUENCIES.map((frequency) => Math.PI * frequency * normalizedTime);
  const sines = phases.map(Math.sin);
  sines[0] -= 2 / Math.PI;
  return [...sines, ...phases.map(Math.cos), normalizedTime - 0.5];
}

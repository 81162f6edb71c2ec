// The splats of all avatars in shared arrays, so that one depth sort resolves the occlusion between avatars.

const DEPTH_BIN_COUNT = 1 << 17;

class Scene {
  constructor(avatarTensors) {
    this.splatOffsets = []; // The index of each avatar's first splat.
    this.splatCount = 0;
    for (const tensors of avatarTensors) {
      this.splatOffsets.push(this.splatCount);
      this.splatCount += tensors.opacities.length;
    }
    this.meansAndGains = new Float32Array(4 * this.splatCount);
    this.avatars = avatarTensors.map(
      (tensors, index) => new Avatar(tensors, this.meansAndGains.subarray(4 * this.splatOffsets[index])),
    );
    this.heightM = Math.max(...this.avatars.map((avatar) => avatar.heightM));

    this.skinWeights = this.concatenateTensors("weights", Uint8Array, 4);
    this.skinJoints = this.concatenateTensors("joints", Int16Array, 4); // Indices into the joints of all avatars.
    this.jointsPerAvatar = avatarTensors[0].parents.length;
    this.avatars.forEach((avatar, index) => {
      const start = 4 * this.splatOffsets[index];
      const end = start + 4 * avatar.splatCount;
      for (let slot = start; slot < end; slot++) this.skinJoints[slot] += index * this.jointsPerAvatar;
    });
    this.drawOrder = new Uint32Array(this.splatCount);
    this.sortKeys = new Float32Array(this.splatCount);
    this.binOffsets = new Uint32Array(DEPTH_BIN_COUNT + 1);
  }

  // Concatenates the (layerCount, splats, width) tensor `key` along the splat axis. A missing tensor counts as zeros.
  concatenateTensors(key, ArrayType, width, layerCount = 1) {
    const values = new ArrayType(layerCount * width * this.splatCount);
    this.avatars.forEach(({ tensors, splatCount }, index) => {
      if (!tensors[key]) return;
      for (let layer = 0; layer < layerCount; layer++) {
        const offset = width * (layer * this.splatCount + this.splatOffsets[index]);
        values.set(getRow(tensors[key], layer, width * splatCount), offset);
      }
    });
    return values;
  }

  setPose(clip, frame) {
    this.avatars.forEach((avatar, index) => avatar.setPose(clip, frame, clip.isReplay[index]));
  }

  // Fills `drawOrder` back to front with a counting sort. `cameraFromRest` holds one transform per joint.
  sortByDepth(cameraFromRest) {
    const { splatCount, meansAndGains, sortKeys, binOffsets, drawOrder, skinJoints, skinWeights } = this;
    let minDepth = Infinity;
    let maxDepth = -Infinity;
    for (let splat = 0; splat < splatCount; splat++) {
      const x = meansAndGains[4 * splat];
      const y = meansAndGains[4 * splat + 1];
      const z = meansAndGains[4 * splat + 2];
      let depth = 0;
      for (let slot = 4 * splat; slot < 4 * splat + 4; slot++) {
        const row = 12 * skinJoints[slot] + 8;
        const jointDepth =
          cameraFromRest[row] * x + cameraFromRest[row + 1] * y + cameraFromRest[row + 2] * z + cameraFromRest[row + 3];
        depth += skinWeights[slot] * jointDepth;
      }
      sortKeys[splat] = depth;
      minDepth = Math.min(minDepth, sortKeys[splat]);
      maxDepth = Math.max(maxDepth, sortKeys[splat]);
    }

    const binsPerDepth = (DEPTH_BIN_COUNT - 1) / (maxDepth - minDepth || 1);
    binOffsets.fill(0);
    for (let splat = 0; splat < splatCount; splat++) {
      const bin = Math.floor((maxDepth - sortKeys[splat]) * binsPerDepth);
      sortKeys[splat] = bin;
      binOffsets[bin + 1]++;
    }
    for (let bin = 1; bin < DEPTH_BIN_COUNT; bin++) binOffsets[bin] += binOffsets[bin - 1];
    for (let splat = splatCount - 1; splat >= 0; splat--) drawOrder[binOffsets[sortKeys[splat]]++] = splat;
  }
}

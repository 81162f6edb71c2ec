// Decodes the page's data: a gzipped, base64-encoded safetensors file. export/page.py lists its keys.

const ARRAY_TYPES = { U8: Uint8Array, I8: Int8Array, I16: Int16Array, F16: Uint16Array, F32: Float32Array };

function decodeFloat16(bits) {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

function decompressBase64(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
}

// Returns the metadata and the tensors, as flat typed arrays. Float16 is converted to float32.
function parseSafetensors(buffer) {
  const dataStart = 8 + new DataView(buffer).getUint32(0, true);
  const { __metadata__: metadata, ...entries } = JSON.parse(new TextDecoder().decode(buffer.slice(8, dataStart)));
  const tensors = {};
  for (const [key, { dtype, data_offsets: [start, end] }] of Object.entries(entries)) {
    const values = new ARRAY_TYPES[dtype](buffer.slice(dataStart + start, dataStart + end));
    tensors[key] = dtype === "F16" ? Float32Array.from(values, decodeFloat16) : values;
  }
  return { metadata, tensors };
}

// Returns the clips, and one object of tensors per avatar.
async function loadSceneData(base64) {
  const { metadata, tensors } = parseSafetensors(await decompressBase64(base64));
  const clips = JSON.parse(metadata.clips).map(({ name, fps, replays: isReplay, apartM: groupRadiusM }, index) => {
    const cameraTargets = tensors[`focus.${index}`];
    return { index, name, fps, isReplay, groupRadiusM, cameraTargets, frameCount: cameraTargets.length / 3 };
  });
  const avatarTensors = clips[0].isReplay.map(() => ({}));
  for (const [key, values] of Object.entries(tensors)) {
    const [avatarIndex, avatarKey] = key.split("/");
    if (avatarKey) avatarTensors[avatarIndex][avatarKey] = values;
  }
  return { avatarTensors, clips };
}

// Linearly interpolates `values`, which has one row per frame of `clip`, at a fractional `frame`.
function interpolateFrames(values, clip, frame) {
  const width = values.length / clip.frameCount;
  const index = Math.floor(frame);
  const row = getRow(values, index, width);
  const nextRow = getRow(values, Math.min(index + 1, clip.frameCount - 1), width);
  return Float32Array.from(row, (value, column) => value + (frame - index) * (nextRow[column] - value));
}

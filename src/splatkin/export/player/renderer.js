// Renders a Scene with WebGL 2, in two passes: splats into a texture, then that texture over the background.

const LIGHT_VALUE_COUNT = 24; // Eight SH coefficients for each of three channels.
const SHADOW_JOINT_COUNT = 22; // The body joints, without the face and the fingers.
// For each typed array: the suffix of the WebGL internal format, and the name of the WebGL type.
const TEXTURE_TYPES = new Map([
  [Float32Array, ["32F", "FLOAT"]],
  [Uint8Array, ["8UI", "UNSIGNED_BYTE"]],
  [Int8Array, ["8I", "BYTE"]],
  [Int16Array, ["16I", "SHORT"]],
]);

class Renderer {
  constructor(gl, scene) {
    this.gl = gl;
    this.scene = scene;
    this.textures = new Map(); // By the name of the sampler uniform.
    // Blending in 8 bits rounds faint splats away, so half floats are used where they are renderable.
    const hasHalfFloats = gl.getExtension("EXT_color_buffer_float") || gl.getExtension("EXT_color_buffer_half_float");
    this.targetFormat = hasHalfFloats ? gl.RGBA16F : gl.RGBA8;
    this.targetType = hasHalfFloats ? gl.HALF_FLOAT : gl.UNSIGNED_BYTE;
    this.splatProgram = this.createProgram(SPLAT_VERTEX_SHADER, SPLAT_FRAGMENT_SHADER);
    this.compositeProgram = this.createProgram(COMPOSITE_VERTEX_SHADER, COMPOSITE_FRAGMENT_SHADER);
    this.framebuffer = gl.createFramebuffer();
    this.uploadStaticData();

    const location = gl.getAttribLocation(this.splatProgram, "splatIndex");
    gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
    gl.enableVertexAttribArray(location);
    gl.vertexAttribIPointer(location, 1, gl.UNSIGNED_INT, 0, 0);
    gl.vertexAttribDivisor(location, 1);
    gl.enable(gl.BLEND);
    gl.blendFunc(gl.ONE, gl.ONE_MINUS_SRC_ALPHA);
  }

  createProgram(vertexSource, fragmentSource) {
    const { gl } = this;
    const program = gl.createProgram();
    for (const [type, source] of [[gl.VERTEX_SHADER, vertexSource], [gl.FRAGMENT_SHADER, fragmentSource]]) {
      const shader = gl.createShader(type);
      gl.shaderSource(shader, SHADER_HEADER + source);
      gl.compileShader(shader);
      if (!gl.getShaderParameter(shader, gl.COMPILE_STATUS)) throw new Error(gl.getShaderInfoLog(shader));
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
    return program;
  }

  // Uploads the data that depends on neither the pose nor the camera.
  uploadStaticData() {
    const { gl, scene } = this;
    const shCount = Math.max(
      ...scene.avatars.map(({ tensors, splatCount }) => (tensors["shading.harmonics"]?.length ?? 0) / (3 * splatCount)),
    );
    const lights = scene.avatars.flatMap(
      ({ tensors }) => [...(tensors["shading.light"] ?? new Float32Array(LIGHT_VALUE_COUNT))],
    );
    gl.pixelStorei(gl.UNPACK_ALIGNMENT, 1);
    this.uploadTexture("quats", scene.concatenateTensors("quats_wxyz", Int16Array, 4), 4);
    this.uploadTexture("logScales", scene.concatenateTensors("log_scales", Float32Array, 3), 3);
    this.uploadTexture("colors", scene.concatenateTensors("colors", Uint8Array, 3), 3);
    this.uploadTexture("opacities", scene.concatenateTensors("opacities", Uint8Array, 1), 1);
    this.uploadTexture("skinJoints", scene.skinJoints, 4);
    this.uploadTexture("skinWeights", scene.skinWeights, 4);
    this.uploadTexture("normals", scene.concatenateTensors("shading.normals", Int8Array, 3), 3);
    this.uploadTexture("shCoefficients", scene.concatenateTensors("shading.harmonics", Int8Array, 3, shCount), 3);
    this.uploadTexture("lightCoefficients", Float32Array.from(lights), 3);
    const getLocation = this.useProgram(this.splatProgram);
    gl.uniform1i(getLocation("splatCount"), scene.splatCount);
    gl.uniform1i(getLocation("shCount"), shCount);
    gl.uniform1i(getLocation("jointsPerAvatar"), scene.jointsPerAvatar);
  }

  // Activates and returns the texture `name`, creating it on first use. Each texture has its own texture unit.
  bindTexture(name) {
    const { gl, textures } = this;
    if (!textures.has(name)) textures.set(name, { unit: textures.size, texture: gl.createTexture() });
    const { unit, texture } = textures.get(name);
    gl.activeTexture(gl.TEXTURE0 + unit);
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.NEAREST);
    gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAG_FILTER, gl.NEAREST);
    return texture;
  }

  // Uploads the typed array `values` as a data texture with `channelCount` values per texel.
  uploadTexture(name, values, channelCount) {
    const { gl } = this;
    const height = Math.ceil(values.length / (channelCount * DATA_TEXTURE_WIDTH)) || 1;
    const paddedValues = new values.constructor(channelCount * DATA_TEXTURE_WIDTH * height);
    paddedValues.set(values);
    const [formatSuffix, typeName] = TEXTURE_TYPES.get(values.constructor);
    const channels = "RGBA".slice(0, channelCount);
    const internalFormat = gl[channels + formatSuffix];
    const format = gl[(channelCount > 1 ? channels : "RED") + (typeName === "FLOAT" ? "" : "_INTEGER")];
    this.bindTexture(name);
    gl.texImage2D(gl.TEXTURE_2D, 0, internalFormat, DATA_TEXTURE_WIDTH, height, 0, format, gl[typeName], paddedValues);
  }

  // Activates `program` and sets its samplers, and the intrinsics of `camera` if given. Returns a uniform lookup.
  useProgram(program, camera) {
    const { gl } = this;
    const getLocation = (name) => gl.getUniformLocation(program, name);
    gl.useProgram(program);
    this.textures.forEach(({ unit }, name) => gl.uniform1i(getLocation(name), unit));
    if (camera) {
      gl.uniform2f(getLocation("sizePx"), camera.width, camera.height);
      gl.uniform2fv(getLocation("principalPointPx"), camera.centrePx);
      gl.uniform1f(getLocation("focalPx"), camera.focalPx);
    }
    return getLocation;
  }

  // Resizes the canvas and the render target of the bound framebuffer.
  resizeTarget(width, height) {
    const { gl } = this;
    this.width = gl.canvas.width = width;
    this.height = gl.canvas.height = height;
    const texture = this.bindTexture("splatImage");
    gl.texImage2D(gl.TEXTURE_2D, 0, this.targetFormat, width, height, 0, gl.RGBA, this.targetType, null);
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, texture, 0);
    gl.viewport(0, 0, width, height);
  }

  // `background` is RGB from 0 to 1. `floorDisc` is the x, z and radius of the visible floor, in meters.
  render(camera, background, floorDisc) {
    const { gl, scene } = this;
    const { width, height, view: cameraFromWorld } = camera;
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.framebuffer);
    if (this.width !== width || this.height !== height) this.resizeTarget(width, height);
    const worldFromRest = scene.avatars.flatMap((avatar) => avatar.worldFromRest);
    const cameraFromRest = Float32Array.from(
      worldFromRest.flatMap((transform) => [...multiplyTransforms(cameraFromWorld, transform)]),
    );
    const shadowSpheres = scene.avatars.flatMap(({ joints }) => joints.slice(0, SHADOW_JOINT_COUNT));
    scene.sortByDepth(cameraFromRest);
    this.uploadTexture("shadowSpheres", Float32Array.from(shadowSpheres.flat()), 3);
    this.uploadTexture("cameraFromRest", cameraFromRest, 4);
    this.uploadTexture("meansAndGains", scene.meansAndGains, 4);
    gl.bufferData(gl.ARRAY_BUFFER, scene.drawOrder, gl.STREAM_DRAW);
    this.useProgram(this.splatProgram, camera);
    gl.clear(gl.COLOR_BUFFER_BIT);
    gl.drawArraysInstanced(gl.TRIANGLE_STRIP, 0, 4, scene.splatCount);

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    const getLocation = this.useProgram(this.compositeProgram, camera);
    gl.uniform3fv(getLocation("background"), background);
    gl.uniform3fv(getLocation("eye"), camera.eye);
    gl.uniform1i(getLocation("shadowSphereCount"), shadowSpheres.length);
    // GLSL reads the row-major rotation as column-major, which inverts it.
    gl.uniformMatrix3fv(getLocation("worldFromCamera"), false, cameraFromWorld.filter((_, index) => index % 4 < 3));
    gl.uniform3fv(getLocation("floorDisc"), floorDisc);
    gl.drawArrays(gl.TRIANGLE_STRIP, 0, 4);
  }
}

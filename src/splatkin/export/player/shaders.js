// GLSL sources. The splat shaders mirror splat/reference.py and splat/shading.py, with pixel y pointing down.

const DATA_TEXTURE_WIDTH_BITS = 11;
const DATA_TEXTURE_WIDTH = 1 << DATA_TEXTURE_WIDTH_BITS;

const SHADER_HEADER = `#version 300 es
precision highp float;
precision highp int;
precision highp sampler2D;
precision highp usampler2D;
precision highp isampler2D;
uniform vec2 sizePx, principalPointPx;
uniform float focalPx;

// Converts an array index to coordinates in a data texture.
ivec2 getTexel(int index) { return ivec2(index & ${DATA_TEXTURE_WIDTH - 1}, index >> ${DATA_TEXTURE_WIDTH_BITS}); }
`;
const QUAD_CORNER = "vec2(gl_VertexID & 1, gl_VertexID >> 1) * 2.0 - 1.0";

const SPLAT_VERTEX_SHADER = `
in uint splatIndex;
uniform sampler2D meansAndGains, logScales, cameraFromRest, lightCoefficients;
uniform usampler2D colors, opacities, skinWeights;
uniform isampler2D quats, skinJoints, normals, shCoefficients;
uniform int splatCount, shCount, jointsPerAvatar;
out vec2 offsetSigmas; // From the splat's center, in standard deviations.
flat out vec4 color;

const float NEAR_PLANE_M = 0.01;
const float LOW_PASS_VARIANCE = 0.3; // In square pixels.

// The spherical harmonics of degrees 1 and 2.
float[8] evaluateShBasis(vec3 direction) {
  vec3 d = direction / max(length(direction), 1e-12);
  return float[8](
    -0.48860251 * d.y, 0.48860251 * d.z, -0.48860251 * d.x,
    1.09254843 * d.x * d.y, -1.09254843 * d.y * d.z, 0.31539157 * (3.0 * d.z * d.z - 1.0),
    -1.09254843 * d.x * d.z, 0.54627422 * (d.x * d.x - d.y * d.y));
}

void main() {
  // Linear blend skinning, directly into the camera frame.
  ivec2 texel = getTexel(int(splatIndex));
  ivec4 joints = texelFetch(skinJoints, texel, 0);
  vec4 weights = vec4(texelFetch(skinWeights, texel, 0)) / 255.0;
  vec4 meanAndGain = texelFetch(meansAndGains, texel, 0);
  mat3x4 transformRows = mat3x4(0.0);
  for (int slot = 0; slot < 4; slot++) {
    for (int row = 0; row < 3; row++) {
      transformRows[row] += weights[slot] * texelFetch(cameraFromRest, getTexel(3 * joints[slot] + row), 0);
    }
  }
  vec3 mean = vec4(meanAndGain.xyz, 1.0) * transformRows;
  mat3 linear = transpose(mat3(transformRows));
  vec2 centerPx = focalPx * mean.xy / mean.z + principalPointPx;

  // Project the covariance, and compensate the opacity for the low-pass filter.
  vec4 q = normalize(vec4(texelFetch(quats, texel, 0)).yzwx);
  mat3 skew = mat3(0.0, q.z, -q.y, -q.z, 0.0, q.x, q.y, -q.x, 0.0);
  mat3 axes = linear * (mat3(1.0) + 2.0 * q.w * skew + 2.0 * skew * skew);
  vec3 scales = exp(texelFetch(logScales, texel, 0).xyz) / mean.z;
  vec2 jacobianPointPx = clamp(centerPx, -0.15 * sizePx, 1.15 * sizePx) - principalPointPx;
  vec3 factorX = vec3(focalPx, 0.0, -jacobianPointPx.x) * axes * scales;
  vec3 factorY = vec3(0.0, focalPx, -jacobianPointPx.y) * axes * scales;
  float covXX = dot(factorX, factorX) + LOW_PASS_VARIANCE;
  float covXY = dot(factorX, factorY);
  float covYY = dot(factorY, factorY) + LOW_PASS_VARIANCE;
  float unfilteredSqrtDet = length(cross(factorX, factorY));
  float sqrtDet = sqrt(unfilteredSqrtDet * unfilteredSqrtDet + LOW_PASS_VARIANCE * (covXX + covYY)
    - LOW_PASS_VARIANCE * LOW_PASS_VARIANCE);
  float opacity = float(texelFetch(opacities, texel, 0).x) / 255.0 * unfilteredSqrtDet / sqrtDet;
  if (!(mean.z > NEAR_PLANE_M && opacity > 1.0 / 255.0)) {
    gl_Position = vec4(0.0, 0.0, 2.0, 1.0); // Outside the clip volume.
    return;
  }

  vec3 albedo = vec3(texelFetch(colors, texel, 0).xyz) / 255.0;
  vec3 irradiance = vec3(1.0);
  float[8] viewBasis = evaluateShBasis(mean * linear);
  float[8] normalBasis = evaluateShBasis(linear * vec3(texelFetch(normals, texel, 0).xyz));
  int avatarIndex = joints.x / jointsPerAvatar;
  for (int term = 0; term < 8; term++) {
    if (term < shCount) {
      ivec2 coefficientTexel = getTexel(term * splatCount + int(splatIndex));
      albedo += viewBasis[term] * vec3(texelFetch(shCoefficients, coefficientTexel, 0).xyz) / 127.0;
    }
    irradiance += normalBasis[term] * texelFetch(lightCoefficients, getTexel(avatarIndex * 8 + term), 0).xyz;
  }
  color = vec4(clamp(albedo * irradiance * meanAndGain.w, 0.0, 1.0), opacity);

  // Transform the quad by the covariance's Cholesky factor. It extends to where alpha falls below 1/255.
  offsetSigmas = (${QUAD_CORNER}) * sqrt(2.0 * log(255.0 * opacity));
  vec2 cornerPx = centerPx
    + vec2(covXX * offsetSigmas.x, covXY * offsetSigmas.x + sqrtDet * offsetSigmas.y) / sqrt(covXX);
  gl_Position = vec4((cornerPx / sizePx * 2.0 - 1.0) * vec2(1.0, -1.0), 0.0, 1.0);
}`;

const SPLAT_FRAGMENT_SHADER = `
in vec2 offsetSigmas;
flat in vec4 color;
out vec4 fragColor;
void main() {
  float alpha = min(color.a * exp(-0.5 * dot(offsetSigmas, offsetSigmas)), 0.99);
  fragColor = vec4(color.rgb, 1.0) * alpha * step(1.0 / 255.0, alpha);
}`;

const COMPOSITE_VERTEX_SHADER = `void main() { gl_Position = vec4(${QUAD_CORNER}, 0.0, 1.0); }`;

// Composites the splats over the background and a floor, which has a grid and the soft shadow of a sphere per joint.
const COMPOSITE_FRAGMENT_SHADER = `
uniform sampler2D splatImage, shadowSpheres;
uniform vec3 background, eye, floorDisc;
uniform mat3 worldFromCamera;
uniform int shadowSphereCount;
out vec4 fragColor;

const float GRID_LINES_PER_M = 2.0;
const float FLOOR_FADE_M = 2.2;
const float SPHERE_SQUARED_RADIUS = 0.0045;
const float SHADOW_STRENGTH = 0.6;

void main() {
  vec2 pixel = vec2(gl_FragCoord.x, sizePx.y - gl_FragCoord.y);
  vec3 ray = worldFromCamera * vec3((pixel - principalPointPx) / focalPx, 1.0);
  vec2 floorPoint = eye.xz + ray.xz * eye.y / max(-ray.y, 1e-4);
  vec2 gridPoint = GRID_LINES_PER_M * floorPoint;
  vec2 lineCoverage = 1.0 - min(abs(fract(gridPoint - 0.5) - 0.5) / max(fwidth(gridPoint), 1e-6), 1.0);
  float floorAlpha = float(ray.y < 0.0 && eye.y > 0.0)
    * smoothstep(0.0, FLOOR_FADE_M, floorDisc.z - distance(floorPoint, floorDisc.xy));

  float occlusion = 0.0;
  for (int index = 0; floorAlpha > 0.0 && index < shadowSphereCount; index++) {
    vec3 sphere = texelFetch(shadowSpheres, getTexel(index), 0).xyz;
    vec3 toSphere = vec3(sphere.x - floorPoint.x, max(sphere.y, 0.0) + 0.05, sphere.z - floorPoint.y);
    occlusion += SPHERE_SQUARED_RADIUS * toSphere.y * pow(dot(toSphere, toSphere), -1.5);
  }
  float shadow = SHADOW_STRENGTH * floorAlpha * (1.0 - exp(-occlusion));

  float luminance = dot(background, vec3(0.3, 0.6, 0.1));
  vec3 floorColor = background + 0.08 * floorAlpha * (1.0 - luminance);
  vec3 lineColor = vec3(step(luminance, 0.5));
  floorColor = mix(floorColor, lineColor, 0.07 * floorAlpha * max(lineCoverage.x, lineCoverage.y));
  vec4 foreground = texelFetch(splatImage, ivec2(gl_FragCoord.xy), 0);
  fragColor = vec4(foreground.rgb + (1.0 - foreground.a) * floorColor * (1.0 - shadow), 1.0);
}`;

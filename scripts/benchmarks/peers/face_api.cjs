// face-api.js on WebAssembly with its tiny detector: the age of each photo's largest face.
// Usage: node face_api.cjs PATHS.json box|aligned. "aligned" also runs its landmark network.
const fs = require("node:fs");
const path = require("node:path");
const sharp = require("sharp");
const tf = require("@tensorflow/tfjs");
require("@tensorflow/tfjs-backend-wasm");
const faceapi = require("@vladmandic/face-api/dist/face-api.node-wasm.js");

// APPA-REAL's crops are small, so the default of 416 would only be slower.
const options = new faceapi.TinyFaceDetectorOptions({ inputSize: 224 });

async function estimateAge(file, isAligned) {
  const pixels = sharp(file).autoOrient().removeAlpha().toColourspace("srgb").raw();
  const { data, info } = await pixels.toBuffer({ resolveWithObject: true });
  const image = tf.tensor3d(data, [info.height, info.width, 3], "int32");
  const task = faceapi.detectAllFaces(image, options);
  const faces = await (isAligned ? task.withFaceLandmarks() : task).withAgeAndGender();
  image.dispose();
  faces.sort((a, b) => b.detection.box.area - a.detection.box.area);
  return faces[0]?.age ?? null;
}

async function main() {
  await tf.setBackend("wasm");
  const weights = path.join(__dirname, "node_modules/@vladmandic/face-api/model");
  for (const name of ["tinyFaceDetector", "faceLandmark68Net", "ageGenderNet"]) {
    await faceapi.nets[name].loadFromDisk(weights);
  }
  const files = JSON.parse(fs.readFileSync(process.argv[2]));
  const isAligned = process.argv[3] === "aligned";
  for (const file of files.slice(0, 3)) await estimateAge(file, isAligned);
  const ages = [];
  const start = performance.now();
  for (const file of files) ages.push(await estimateAge(file, isAligned));
  console.log(JSON.stringify({ seconds: (performance.now() - start) / 1000, ages }));
}

main();

// Runs a standalone edge-uq file in onnxruntime-web. It uses nothing of Node's, so a page can import it too.

import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";

// onnxruntime-web does not show a model's metadata. This is the part of ONNX's schema that holds it.
const Model = protobuf.parse('syntax = "proto3"; message Model { map<string, string> metadata = 14; }').root.Model;

/** Returns a self-test's frame at the size that the file takes. */
function stretched(golden, height, width) {
  const stored = Uint8Array.from(golden.image.match(/../g), (pair) => parseInt(pair, 16));
  const [rows, columns] = golden.shape;
  const pixels = new Uint8Array(height * width * 3);
  for (let y = 0, to = 0; y < height; y++)
    for (let x = 0; x < width; x++) {
      const from = 3 * (Math.floor((y * rows) / height) * columns + Math.floor((x * columns) / width));
      for (let channel = 0; channel < 3; channel++) pixels[to++] = stored[from + channel];
    }
  return pixels;
}

/**
 * Returns a function from a frame to its answer, once the file has passed its self-test.
 * `options` go to onnxruntime-web, as in `{ executionProviders: ["webgpu"] }`.
 */
export async function openModel(file, options = {}) {
  const bytes = new Uint8Array(file);
  const session = await ort.InferenceSession.create(bytes, options);
  const facts = Model.decode(bytes).metadata;
  if (!facts.self_test) throw new Error("not a file from this release's `edge-uq export --standalone`");
  const run = (pixels, height, width) => session.run({ image: new ort.Tensor("uint8", pixels, [height, width, 3]) });
  const fixed = JSON.parse(facts.frame ?? "null");

  for (const golden of JSON.parse(facts.self_test)) {
    const [height, width] = fixed ?? golden.shape;
    for (const [name, { data }] of Object.entries(await run(stretched(golden, height, width), height, width))) {
      const { low, high } = golden.outputs[name];
      // Written so that a NaN fails.
      if (data.length !== low.length || !data.every((value, place) => low[place] <= value && value <= high[place]))
        throw new Error(`the self-test fails on this machine: \`${name}\` is out of bounds`);
    }
  }

  const [verdicts, classes, reasons] = ["verdicts", "classes", "reasons"].map((name) => JSON.parse(facts[name]));
  /** `pixels` is a Uint8Array with rows of R, G, B. From a canvas, leave out every fourth byte. */
  return async (pixels, height, width) => {
    if (fixed && (height !== fixed[0] || width !== fixed[1]))
      throw new Error(`the frame is ${height}x${width}, and this file takes only ${fixed.join("x")}`);
    const outputs = await run(pixels, height, width);
    if (!Number.isFinite(outputs.confidence.data[0])) throw new Error("the network gave NaN");
    return {
      verdict: verdicts[outputs.verdict.data[0]],
      label: classes[outputs.label.data[0]],
      confidence: outputs.confidence.data[0],
      reasons: reasons.filter((_, place) => outputs.reasons.data[place]),
      jpegLimit: outputs.jpeg_limit.data[0],
      bundle: facts.bundle_sha256,
    };
  };
}

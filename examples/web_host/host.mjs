// Runs a standalone edge-uq file in onnxruntime-web. It uses nothing of Node's, so a page can import it too.

import * as ort from "onnxruntime-web";
import protobuf from "protobufjs";

// onnxruntime-web does not show a model's metadata. This is the part of ONNX's schema that holds it.
const Model = protobuf.parse('syntax = "proto3"; message Model { map<string, string> metadata = 14; }').root.Model;

/** Returns a function from a frame to its answer, once the file has passed its self-test. */
export async function openModel(bytes) {
  const session = await ort.InferenceSession.create(bytes);
  const facts = Model.decode(bytes).metadata;
  if (!facts.self_test) throw new Error("not a file from this release's `edge-uq export --standalone`");
  const run = (pixels, shape) => session.run({ image: new ort.Tensor("uint8", pixels, shape) });

  for (const golden of JSON.parse(facts.self_test)) {
    const pixels = Uint8Array.from(golden.image.match(/../g), (pair) => parseInt(pair, 16));
    for (const [name, { data }] of Object.entries(await run(pixels, golden.shape))) {
      const { low, high } = golden.outputs[name];
      // Written so that a NaN fails.
      if (data.length !== low.length || !data.every((value, place) => low[place] <= value && value <= high[place]))
        throw new Error(`the self-test fails on this machine: \`${name}\` is out of bounds`);
    }
  }

  const [verdicts, classes, reasons] = ["verdicts", "classes", "reasons"].map((name) => JSON.parse(facts[name]));
  /** `pixels` is a Uint8Array with rows of R, G, B. From a canvas, leave out every fourth byte. */
  return async (pixels, height, width) => {
    const outputs = await run(pixels, [height, width, 3]);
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

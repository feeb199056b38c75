// Calls the server at ADDRESS with @grpc/grpc-js, and prints what it saw as JSON.
// node client.js ADDRESS PROTO INCLUDE_FOLDER
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");
const { once } = require("node:events");
const { promisify } = require("node:util");

const [address, proto, include] = process.argv.slice(2);
const schema = loader.loadSync(proto, { keepCase: true, includeDirs: [include] });
const { GRPCInferenceService } = grpc.loadPackageDefinition(schema).inference;
const connect = (options) =>
  new GRPCInferenceService(address, grpc.credentials.createInsecure(), {
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
    ...options,
  });
const client = connect();
const infer = promisify(client.ModelInfer.bind(client));

function request(model_name, values, parameters = {}, id = "") {
  const input = { name: "IN", datatype: "INT32", shape: [values.length] };
  return { model_name, id, parameters, inputs: [{ ...input, contents: { int_contents: values } }] };
}

function numbers({ raw_output_contents: [raw] }) {
  return Array.from({ length: raw.length / 4 }, (_, index) => raw.readInt32LE(4 * index));
}

const upTo = (count) => [...Array(count).keys()];
const statusOf = (call) => call.catch((error) => [grpc.status[error.code], error.details]);

async function main() {
  const seen = {};
  const many = await Promise.all(upTo(500).map((number) => infer(request("echo", [number]))));
  seen.many = many.flatMap(numbers);

  const large = upTo(3_000_000);
  const echoed = numbers(await infer(request("echo", large)));
  seen.large = echoed.length === large.length && echoed.every((value, index) => value === index);

  const zipping = connect({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip });
  seen.zipped = numbers(await promisify(zipping.ModelInfer.bind(zipping))(request("echo", [7, 7])));

  seen.error = await statusOf(infer(request("puppet", [1], { error: { string_param: "é 100%" } })));
  const gated = request("puppet", [1], { gated: { bool_param: true } }, "late");
  [seen.late] = await statusOf(infer(gated, { deadline: Date.now() + 1000 }));

  const stream = client.ModelStreamInfer();
  seen.streamed = [];
  stream.on("data", (message) => seen.streamed.push(...numbers(message.infer_response)));
  stream.end(request("talker", [1], { count: { int64_param: 300 } }));
  await once(stream, "end");

  console.log(JSON.stringify(seen));
  client.close();
  zipping.close();
}

main();

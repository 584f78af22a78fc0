// Prints what JavaScript makes of stored values and User-Agents, one case a line:
//
//     node javascript.mjs 400 > javascript.tsv
//
// "number" rows hold a quoted value, String(count) and String(count + 1).
// "agent" rows hold a header's bytes in hex, and their hash.
let state = 1;
const below = (n) => Math.floor(((state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32) * n);
const pick = (from) => from[below(from.length)];
const some = (from, most) => Array.from({ length: below(most + 1) }, () => pick(from));
const text = (from, most) => some(from, most).join("");

const spaces = [..."\t\n\v\f\r \u00a0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff\u0085\u180e\u200b\0\x1c"];
for (let c = 0x2000; c <= 0x200a; c++) spaces.push(String.fromCharCode(c));
const digits = "0123456789";
const sign = () => pick(["", "", "-", "+"]);
const makers = [
  () => text([..."0011259..eE+-_xXoObBpfn ", "Infinity"], 6),
  () => text(spaces, 2) + below(400) + text(spaces, 2),
  () => sign() + text(digits, 25) + pick(["", "."]) + text(digits, 20),
  () => sign() + text(digits, 4) + "." + text(digits, 18) + pick("eE") + sign() + below(pick([25, 340])),
  () => pick(["0x", "0X"]) + text("0123456789abcdefABCDEF", 20),
  () => pick(["0o", "0O"]) + text("01234567", 24),
  () => pick(["0b", "0B"]) + text("01", 70),
  () => String(new Float64Array(new Uint32Array([below(2 ** 32), below(2 ** 32)]).buffer)[0]),
  () => String(-1 + pick([1, -1]) * 10 ** -below(17)),
];

function number(value) {
  const count = Number.isFinite(Number(value)) ? Number(value) : 0;
  const quoted = JSON.stringify(value).replace(/[^ -~]/g, (c) => "\\u" + c.charCodeAt(0).toString(16).padStart(4, "0"));
  console.log(["number", quoted, String(count), String(count + 1)].join("\t"));
}

function agent(bytes) {
  const ua = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
  let hash = 0x811c9dc5;
  for (let i = 0; i < ua.length; i++) hash = Math.imul(hash ^ ua.charCodeAt(i), 0x01000193);
  console.log(["agent", bytes.toString("hex"), (hash >>> 0).toString(16).padStart(8, "0")].join("\t"));
}

`. + - -0 -1 5. .5 .e1 5.e1 1e 1e+ 010 08 0x 0o8 0b2 -0x1 +0x1 0x1p2 0x1.8 0x_1 1_0 1,0 1n 4px ٤ null true
NaN inf Inf infinity Infinity +Infinity -Infinity 1e308 1e309 -1e309 5e-324 2e-324 1e-6 1e-7 1e-10 1e20 1e21
-1e21 999999999999999900000 9007199254740993 0x20000000000001 0x20000000000003 1e99999999999999999999
0e99999999999999999999 1e-99999999999999999999`.split(/\s/).forEach(number);
["", "4 4", "0x" + "f".repeat(256), "0x" + "f".repeat(255), "1" + "0".repeat(500) + "e-500"].forEach(number);
spaces.forEach((s) => number(s + "4" + s));

const pieces = "61 20 80 90 a0 bf c0 c2 e0 e3 ed f0 f4 f5 ff c3a9 e383 e38396 efbbbf efbfbd f09f f09fa4 f09fa496".split(" ");
for (let i = 0; i < Number(process.argv[2]); i++) {
  number(makers[i % makers.length]());
  if (i % 4 === 0) agent(Buffer.from(text(pieces, 8), "hex"));
}

// Runs worker.js under Miniflare: node serve.js HOST:PORT
import { fork } from "node:child_process";
import { readFileSync } from "node:fs";

if (!process.send) {
  // A killed Miniflare leaves its workerd running. So it runs in a child, which
  // outlives this process just long enough to shut down.
  fork(process.argv[1], process.argv.slice(2)).on("exit", (code) => process.exit(code ?? 1));
} else {
  process.on("disconnect", () => process.exit()); // Miniflare's exit hook stops workerd
  const { Miniflare } = await import("miniflare");
  const [host, port] = process.argv[2].split(":");
  await new Miniflare({
    host,
    port: Number(port),
    cf: false, // or it would fetch sample request data from Cloudflare
    modules: true,
    script: readFileSync(new URL("worker.js", import.meta.url), "utf8"),
    compatibilityDate: "2026-04-01",
    kvNamespaces: ["KV"],
  }).ready;
  console.log("worker ready");
}

// A Worker with two doors to one KV namespace: /form, guarded by the two-window
// rules, and the part of Cloudflare's REST API that kvlimit uses.

const valuesPath = /^\/client\/v4\/accounts\/([^/]+)\/storage\/kv\/namespaces\/([^/]+)\/values\/([^/]+)$/;

function fnv1a(text) {
  let hash = 0x811c9dc5;
  for (let i = 0; i < text.length; i++) {
    hash = Math.imul(hash ^ text.charCodeAt(i), 0x01000193);
  }
  return (hash >>> 0).toString(16).padStart(8, "0");
}

// The test names the time, so that no window ends under it.
async function form({ headers }, kv) {
  const now = Number(headers.get("X-Unix-Ms"));
  const client = `rl:${headers.get("CF-Connecting-IP")}:${fnv1a(headers.get("User-Agent") ?? "")}`;
  const windows = [
    { tag: "m", seconds: 60, limit: 5, ttl: 90 },
    { tag: "t", seconds: 600, limit: 20, ttl: 700 },
  ];
  await Promise.all(
    windows.map(async (w) => {
      w.key = `${client}:${w.tag}:${Math.floor(now / (w.seconds * 1000))}`;
      const count = Number(await kv.get(w.key));
      w.count = Number.isFinite(count) ? count : 0;
    }),
  );
  const full = windows.find((w) => w.count >= w.limit);
  if (full) {
    return Response.json({ allowed: false, retryAfterSeconds: full.seconds });
  }
  await Promise.all(windows.map((w) => kv.put(w.key, String(w.count + 1), { expirationTtl: w.ttl })));
  return Response.json({ allowed: true, retryAfterSeconds: 0 });
}

function refuse(status, code, message) {
  return Response.json({ success: false, errors: [{ code, message }], messages: [], result: null }, { status });
}

async function rest(request, url, env) {
  const [, account, namespace, escaped] = valuesPath.exec(url.pathname) ?? [];
  if (account !== "account") return refuse(404, 7003, "no such route");
  if (request.headers.get("Authorization") !== "Bearer test-token") return refuse(401, 10000, "bad token");
  if (namespace !== "forms") return refuse(404, 10013, "no such namespace");

  const key = decodeURIComponent(escaped);
  if (request.method === "PUT") {
    const ttl = url.searchParams.get("expiration_ttl");
    await env.KV.put(key, await request.arrayBuffer(), ttl === null ? {} : { expirationTtl: Number(ttl) });
    return Response.json({ success: true, errors: [], messages: [], result: null });
  }
  const value = await env.KV.get(key, "arrayBuffer");
  if (value === null) return refuse(404, 10009, "no such key");
  return new Response(value, { headers: { "Content-Type": "application/octet-stream" } });
}

export default {
  async fetch(request, env) {
    const url = new URL(request.url);
    if (url.pathname === "/form") return form(request, env.KV);
    if (url.pathname === "/keys") return Response.json((await env.KV.list()).keys);
    return rest(request, url, env);
  },
};

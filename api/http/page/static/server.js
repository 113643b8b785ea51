// Calls to the server. The key stays in this tab, and is never a cookie, which other pages' requests would carry.

export class ServerError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export function setKey(key) {
  sessionStorage.setItem("key", key);
}

export async function send(method, path, body, signal) {
  const key = sessionStorage.getItem("key") ?? "";
  const keyBytes = String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "x-haloq-page": "1", ...(key && { authorization: `Bearer ${keyBytes}` }) };
  const content = body === undefined || body instanceof Blob ? body : JSON.stringify(body);
  const response = await fetch(`page/${path}`, { method, headers, body: content, signal }).catch(() => {
    throw new ServerError("the server cannot be reached");
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  throw new ServerError(answer?.error?.message ?? `the server answered ${response.status}`, response.status);
}

export async function call(method, path, body, signal) {
  return (await send(method, path, body, signal)).json();
}

export async function download(path, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await send("GET", path)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

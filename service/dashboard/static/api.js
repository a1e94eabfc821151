// Reading the service. Paths are relative, so the page also works under a proxy's prefix.

export const root = new URL(".", document.baseURI);

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Services behind one proxy share an origin, and must not get each other's tokens.
const TOKEN_KEY = `token ${root.pathname}`;

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
};

export async function get(path, query = {}) {
  const headers = token.get() ? { authorization: `Bearer ${token.get()}` } : {};
  const url = new URL(path, root);
  url.search = new URLSearchParams(query);
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(30_000) });
  if (response.ok) return response.json();
  // Any other error is a proxy's, and says nothing about a model or a token.
  if (response.headers.get("content-type") !== "application/problem+json") throw new Error(`HTTP ${response.status}`);
  throw new Refusal(response.status, (await response.json()).detail);
}

// A browser resolves a name of one or two dots, and would fetch something else in its place.
export const isUnreachable = (name) => name === "." || name === "..";

// Null for what has been deleted, cannot be a name, or has no result yet.
export const find = (path, query) =>
  get(path, query).catch((error) => ([404, 422].includes(error.status) ? null : Promise.reject(error)));

export const modelPath = (model) => `v1/models/${encodeURIComponent(model)}`;
export const streamPath = (model, stream) => `${modelPath(model)}/streams/${encodeURIComponent(stream)}`;

// Reading the service. Paths are relative, so the page also works under a proxy's prefix.

export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (value) => sessionStorage.setItem("token", value),
};

export async function get(path, query = {}) {
  const headers = token.get() ? { authorization: `Bearer ${token.get()}` } : {};
  const url = new URL(path, document.baseURI);
  url.search = new URLSearchParams(query);
  const response = await fetch(url, { headers, signal: AbortSignal.timeout(30_000) });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).detail);
  return response.json();
}

// Null for what has been deleted, or has no result yet.
export const find = (path, query) =>
  get(path, query).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

export const modelPath = (model) => `v1/models/${encodeURIComponent(model)}`;
export const streamPath = (model, stream) => `${modelPath(model)}/streams/${encodeURIComponent(stream)}`;

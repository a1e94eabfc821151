// The API reference: Swagger UI, with the page's token and address.

import { get, root, token } from "./api.js";
import { byId, load, showView } from "./page.js";

let swagger;

// Swagger UI takes any media type with "json" in it for JSON, and would put the example's lines in quotes.
const ndjsonAsText = () => ({
  afterLoad({ fn }) {
    const sample = fn.getSampleSchema;
    this.fn.getSampleSchema = (schema, type, ...more) =>
      sample(schema, type === "application/x-ndjson" ? "text/plain" : type, ...more);
  },
});

export const reference = {
  ask: () => "openapi.json",

  async read(path) {
    if (swagger) return null;
    const [spec] = await Promise.all([get(path), load("static/swagger-ui-bundle.js"), load("static/swagger-ui.css")]);
    return spec;
  },

  show(spec) {
    showView("docs");
    swagger ??= SwaggerUIBundle({
      // Only the browser knows the prefix that a proxy has put before the service.
      spec: { ...spec, servers: [{ url: root.href.replace(/\/$/, "") }] },
      domNode: byId("docs"),
      plugins: [ndjsonAsText],
      validatorUrl: null,
      onComplete: () => token.get() && swagger.preauthorizeApiKey("token", token.get()),
    });
  },
};

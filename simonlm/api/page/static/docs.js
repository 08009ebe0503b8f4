// Swagger UI, with the API key that the chat page uses.

import { $, button } from "./dom.js";
import { authorization, json } from "./server.js";

async function show() {
  try {
    SwaggerUIBundle({
      domNode: $("docs"),
      spec: await json("openapi.json"),
      validatorUrl: null,
      requestInterceptor: (request) => ({ ...request, headers: { ...request.headers, ...authorization() } }),
    });
  } catch (error) {
    $("docs").replaceChildren(`${error.message} `, button("Try again", show));
  }
}

show();

// Every URL here is relative, so that the page also works under a proxy's prefix.

const TASKS = { YOUR_MODEL: "generate", YOUR_EMBEDDING_MODEL: "embed", YOUR_RERANKING_MODEL: "rank" };
const PLACEHOLDERS = new RegExp(["YOUR_ACCOUNT", ...Object.keys(TASKS)].join("|"), "g");

// The document names no model and no tenant, so the examples get the caller's own as they are sent.
async function fillIn(request) {
  const body = typeof request.body === "string" ? request.body : "";
  const authorization = request.headers.Authorization;
  if (!authorization || !(request.url + body).match(PLACEHOLDERS)) return;
  const reply = await fetch("v1/account", { headers: { authorization } });
  if (!reply.ok) return;
  const { tenant, models } = await reply.json();
  const own = (name) =>
    name in TASKS ? (models.find((model) => model.task === TASKS[name])?.name ?? name) : tenant;
  request.url = request.url.replace(PLACEHOLDERS, (name) => encodeURIComponent(own(name)));
  if (body) request.body = body.replace(PLACEHOLDERS, (name) => JSON.stringify(own(name)).slice(1, -1));
}

async function requestInterceptor(request) {
  // On the admin port, whoever has signed in to the console needs no key here.
  // The console's server.js keeps the proof under this name.
  const proof = localStorage.getItem(`partywall ${new URL(".", location).pathname}`);
  if (proof) request.headers["X-Partywall-Console"] = proof;
  await fillIn(request);
  return request;
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  validatorUrl: null,
  defaultModelsExpandDepth: -1,
  requestInterceptor,
});

// A relative URL, so that the page also works under a proxy's prefix.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#api", validatorUrl: null });

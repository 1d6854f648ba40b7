"""How a chat becomes a prompt and a grammar, and a reply its parts, on any runtime."""

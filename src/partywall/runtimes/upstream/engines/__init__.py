"""One adapter for each upstream engine, written from its source and its running server."""

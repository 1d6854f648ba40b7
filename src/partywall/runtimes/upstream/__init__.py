"""Serves a model from SGLang, vLLM or llama.cpp, which are checked and never trusted."""

"""The backend for a server that somebody else runs, such as vLLM, SGLang, llama.cpp or Ollama."""

"""OpenAI's API: completions, responses, files, batches and webhook endpoints."""

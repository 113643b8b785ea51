"""OpenAI's API, on the same store as every other way in."""

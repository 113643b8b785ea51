"""From a request body to tokens, and from tokens to a response body."""

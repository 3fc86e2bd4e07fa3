"""The HTTP APIs that generate text. Each has a `ParsedRequest` for its requests and responses."""

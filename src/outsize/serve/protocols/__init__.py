"""The HTTP APIs. Each module translates one API's requests and responses."""

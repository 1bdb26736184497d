"""The native engine as a server, in SGLang's format, and the client of such a server."""

"""The service: HTTP, the API dialects, one turn end to end, and the command line."""

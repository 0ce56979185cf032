"""The dashboard at /ui: static files that hold no data, and read-only routes behind the admin key."""

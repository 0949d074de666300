"""OCI images for the backends that have no engine: fetching, unpacking and the cache."""

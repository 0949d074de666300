"""The fork server: a background process with our modules already imported, so that `exec` starts quickly."""

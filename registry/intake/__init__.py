"""Registration: from a caller's files to a version, and the store of copies."""

"""Small helpers that know nothing of pools or jobs: files, units, names, logs and the terminal."""

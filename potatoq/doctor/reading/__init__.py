"""From files, an imported app or a broker to facts. Nothing here judges, and nothing runs a file."""

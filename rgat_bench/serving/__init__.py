"""The engine's clients whose answers leave the process: in a file, or over HTTP."""

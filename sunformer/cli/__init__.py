"""Entry points. They parse flags, set up the process, and call the library."""

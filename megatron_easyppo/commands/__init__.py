"""The command line, and one module or folder for each command."""

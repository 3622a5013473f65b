"""The `report` command, which writes one self-contained HTML page about live or finished runs."""

"""`report`: one page about runs, live or finished, that opens with no network."""

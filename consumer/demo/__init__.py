"""`consumer demo`: the real worker and the real commands, against a stand-in server in a temporary folder."""

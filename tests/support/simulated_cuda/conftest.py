# Collecting doctests imports each module, and importing sitecustomize.py would switch the simulation on.
collect_ignore = ["startup"]

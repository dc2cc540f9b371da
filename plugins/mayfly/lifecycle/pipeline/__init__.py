"""
The work of a run's named steps and trials, which share its cluster.

advance.py is the task of one step or trial. It begins it (begin.py), gets its nodes (nodes.py), trains and collects
with the code of a run without steps, and concludes it (conclude.py). results.py makes the last step's results the
run's.
"""

"""Prediction by a plan: a network is traced once for each shape, and its steps then run without Python between them.

runner.py decides what is planned and for how long. tracing.py follows a `construct`, and rules.py says which steps
each cell and operator becomes. steps.py makes those on the views of views.py, fusing.py merges them, and routine.py
lays out their memory and runs them. The last four know nothing of MindSpore.
"""

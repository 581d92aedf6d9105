"""Runs inside the job's processes and writes the journal.

The job's Python may have no whyhang, so `boot/sitecustomize.py` loads this folder by its path,
under another name. Hence the relative imports, and nothing but the standard library and the job's
torch.
"""

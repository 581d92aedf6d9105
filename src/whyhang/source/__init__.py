"""What the user's code says: its control flow, its calls, and which values differ by rank.

It is handed text, and never opens, imports or runs anything.
"""

"""Attacks. Each file here is one built-in training attack, under the file's name.

`gradient/` is the loop that training and scoring share, and `scoring/` has the other attacks.
"""

"""Matching a face to an enrolled person, at a threshold set for a rate of false accepts."""

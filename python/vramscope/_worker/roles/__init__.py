"""A module for each `Role`. Its `serve` answers requests on a channel, and returns the exit status."""

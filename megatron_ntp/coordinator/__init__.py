"""Membership, blame, commits and succession. One agent of a job runs this."""

"""Random programs, and the tools that check, run and shrink them. `campaign.py` is the way in."""

"""The ladder of tiers, given deltas. No SQL."""

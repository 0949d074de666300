"""Types that every other layer of the agent shares."""

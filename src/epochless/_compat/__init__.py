"""All that reads what earlier releases stored. A cache asks it once, when it opens."""

"""`slackwater bench`: what a backlog costs live traffic, and how much idle time it harvests."""

"""`slackwater run`: a file of rows goes through the queue, and comes back with the answers beside them."""

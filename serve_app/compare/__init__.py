"""`easel compare`: what a change of settings does to the speed and the replies, on the owner's own requests."""

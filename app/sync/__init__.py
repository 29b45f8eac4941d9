"""The path of a sync or flex request: rate limits, the choice of replica, dispatch and metering."""

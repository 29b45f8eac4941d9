"""The subcommands of `slackwater`, but for `run` and `bench`, which have folders of their own."""

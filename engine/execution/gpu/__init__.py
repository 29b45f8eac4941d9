"""Running a model on a GPU: graphs, timing by events, and sampling on the device."""
